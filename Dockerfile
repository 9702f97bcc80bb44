# For hosts with NVIDIA GPUs and a driver for CUDA 13. The CUDA libraries come with torch's wheels.
FROM python:3.11.13-slim-bookworm

# `ray-node` and torch.compile build small libraries at run time. Ray's autoscaler sets workers up with ssh and
# rsync, `ray attach` wants tmux, `ray stop` and users want ps, and KubeRay's probes call wget.
# Debian serves only the newest revision of a package, so a pin would soon fail.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ libc6-dev openssh-client procps rsync tmux wget \
    && rm -rf /var/lib/apt/lists/*

COPY . /opt/source
# faiss-cpu and faiss-gpu install the same module, so the one goes before the other comes.
# Ray Jobs and KubeRay talk to the dashboard, which `ray[default]` brings. On AWS the autoscaler needs boto3,
# which is resolved here together with s3fs because both restrict botocore.
RUN pip install --no-cache-dir --constraint /opt/source/constraints.txt \
        "/opt/source[deepspeed,nvjpeg,s3]" "ray[default]==2.61.0" "boto3==1.44.23" \
    && pip uninstall --yes faiss-cpu \
    && pip install --no-cache-dir --constraint /opt/source/constraints.txt faiss-gpu==1.15.1

RUN useradd --create-home --uid 1000 trainer
USER 1000
WORKDIR /home/trainer
ENV NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
CMD ["softexposure", "--help"]
