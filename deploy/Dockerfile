# From the repository's root: docker build --file deploy/Dockerfile --tag tandem .
FROM rust:1.100-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --locked --release

# The NVIDIA Container Toolkit brings the driver, but not the compiler for the kernels.
FROM python:3.12-slim-bookworm AS nvrtc
RUN pip install --no-cache-dir --target /nvrtc "nvidia-cuda-nvrtc-cu12==12.9.*"

FROM debian:bookworm-slim
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates \
    && rm -r /var/lib/apt/lists \
    && install --directory --owner 10001 --group 10001 /cache
COPY --from=nvrtc /nvrtc/nvidia/cuda_nvrtc/lib /opt/nvrtc
COPY --from=build /source/target/release/tandem /usr/local/bin/tandem
ENV LD_LIBRARY_PATH=/opt/nvrtc XDG_CACHE_HOME=/cache HF_HOME=/cache/huggingface
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001:10001
VOLUME /cache
EXPOSE 8080 7070 7070/udp
ENTRYPOINT ["tandem"]
