# For hosts with NVIDIA GPUs and a driver for CUDA 13. The CUDA libraries come with torch's wheels.
FROM python:3.11.13-slim-bookworm

# `ray-node` and torch.compile build small libraries at run time; Ray's cluster launcher copies with rsync.
# Debian serves only the newest revision of a package, so a pin would soon fail.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ libc6-dev rsync \
    && rm -rf /var/lib/apt/lists/*

COPY . /opt/source
# faiss-cpu and faiss-gpu install the same module, so the one goes before the other comes.
RUN pip install --no-cache-dir --constraint /opt/source/constraints.txt "/opt/source[deepspeed,nvjpeg,s3]" \
    && pip uninstall --yes faiss-cpu \
    && pip install --no-cache-dir --constraint /opt/source/constraints.txt faiss-gpu==1.15.1

RUN useradd --create-home --uid 1000 trainer
USER 1000
WORKDIR /home/trainer
ENV NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
CMD ["softexposure", "--help"]
