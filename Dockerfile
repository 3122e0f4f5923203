# One image for Ray's head and workers. torch's wheels bring CUDA, so a node needs only the driver.
FROM python:3.11-slim-bookworm

# Triton builds its launcher with a C compiler at run time, and KubeRay's probes call wget.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev libgomp1 wget \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 1000 --create-home polyrank

COPY . /opt/polyrank
RUN pip install --no-cache-dir --constraint /opt/polyrank/constraints.txt '/opt/polyrank[s3]'

# Where GKE mounts the driver.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
USER 1000
WORKDIR /home/polyrank
EXPOSE 8000
CMD ["polyrank", "serve", "--host", "0.0.0.0"]
