/* Preloaded by binding.py, which defines OWN: the IPv4 address that replaces the wildcard in bind(). */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Copies `address` to `own` with OWN as its host, and returns the IPv4 host that it had. */
static in_addr_t with_own(const struct sockaddr *address, socklen_t size, struct sockaddr_in6 *own) {
    struct sockaddr_in *four = (struct sockaddr_in *)own;
    in_addr_t old = INADDR_NONE;
    if (!address || size < sizeof *four) return old;
    memcpy(own, address, size < sizeof *own ? size : sizeof *own);
    if (address->sa_family == AF_INET) {
        old = ntohl(four->sin_addr.s_addr);
        four->sin_addr.s_addr = htonl(OWN);
    } else if (address->sa_family == AF_INET6) {
        if (IN6_IS_ADDR_UNSPECIFIED(&own->sin6_addr) || IN6_IS_ADDR_V4MAPPED(&own->sin6_addr))
            old = ntohl(own->sin6_addr.s6_addr32[3]);
        own->sin6_addr.s6_addr32[2] = htonl(0xffff);
        own->sin6_addr.s6_addr32[3] = htonl(OWN);
    }
    return old;
}

static int is_stream(int fd) {
    int type;
    socklen_t size = sizeof type;
    return !getsockopt(fd, SOL_SOCKET, SO_TYPE, &type, &size) && type == SOCK_STREAM;
}

static int is_free(const void *address, socklen_t size) {
    int fd = socket(((const struct sockaddr *)address)->sa_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
    int free = !syscall(SYS_bind, fd, address, size);
    close(fd);
    return free;
}

int bind(int fd, const struct sockaddr *address, socklen_t size) {
    struct sockaddr_in6 own;
    if (with_own(address, size, &own) == INADDR_ANY && is_stream(fd))
        return syscall(SYS_bind, fd, &own, size < sizeof own ? size : sizeof own);
    return syscall(SYS_bind, fd, address, size);
}

/* A client that looks for such a server on loopback is sent to where it now is. */
int connect(int fd, const struct sockaddr *address, socklen_t size) {
    struct sockaddr_in6 own;
    if (with_own(address, size, &own) == INADDR_LOOPBACK && is_stream(fd) && is_free(address, size))
        return syscall(SYS_connect, fd, &own, size < sizeof own ? size : sizeof own);
    return syscall(SYS_connect, fd, address, size);
}
