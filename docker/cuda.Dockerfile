# This image runs the server on NVIDIA GPUs. See docs/guides/deploying.md.
#   docker build -f docker/cuda.Dockerfile -t compile-engine:cuda .
# torch's default build brings the CUDA libraries, and the NVIDIA Container Toolkit mounts the driver.
FROM python:3.11-slim-bookworm
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility

# Triton compiles its launchers at run time.
RUN apt-get update && apt-get install --yes --no-install-recommends g++ && rm -r /var/lib/apt/lists/*

COPY constraints.txt /src/
RUN pip install --no-cache-dir --constraint /src/constraints.txt torch
COPY . /src
RUN pip install --no-cache-dir --constraint /src/constraints.txt '/src[images]' && rm -r /src

# Code is loaded from the compile cache, so only this user may write to it. A new volume takes over this owner.
RUN useradd --uid 1000 --user-group --create-home engine && install --directory --owner engine --group engine /cache
ENV COMPILE_ENGINE_CACHE=/cache/compile_engine \
    HF_HOME=/cache/huggingface \
    TORCHINDUCTOR_CACHE_DIR=/cache/inductor \
    TRITON_CACHE_DIR=/cache/triton
VOLUME /cache
# By number, which lets Kubernetes verify runAsNonRoot.
USER 1000
WORKDIR /home/engine

EXPOSE 8000
# The port opens when the model is ready, which on a first start is after a download and a compile.
HEALTHCHECK --interval=30s --timeout=10s --start-period=30m \
    CMD ["python", "-c", "import http.client, sys; c = http.client.HTTPConnection('127.0.0.1', 8000, timeout=8); c.request('GET', '/health'); sys.exit(c.getresponse().status != 200)"]
ENTRYPOINT ["compile-engine", "serve", "--host", "0.0.0.0"]
