# One case's image. From a checkout:
#   docker build --file docker/Dockerfile --build-arg CASE=starcoder-oom --tag starcoder-oom .
# `memcases image build` does the same from anywhere. docs/containers.md describes the arguments and secrets.

# Any Debian or Ubuntu image with Python 3.10 or later in its archive will do: torch's wheels bring their own CUDA.
ARG BASE=docker.io/nvidia/cuda:12.8.1-base-ubuntu24.04@sha256:133c78a0575303be34164d0b90137a042172bdf60696af01a3c424ab402d86e2

# The case's name stays out of the steps that install its stacks, so that cases with equal locks share that layer.
FROM scratch AS locks
ARG CASE
COPY cases/${CASE}/locks/ /locks/

FROM ${BASE}

# The compiler stays, because `bisect` builds the virtual GPU for each release of torch that it meets.
# gcc and Python's headers build the few locked packages that have no wheel for aarch64.
ARG COMPILER=g++-12
# NVIDIA's runtime prefers the base's compat/libcuda.so to an older driver's, and GeForce cards refuse it (Error 804).
# Archives drop superseded versions, so pinning these would only break the build.
# hadolint ignore=DL3008
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        ca-certificates gcc python3 python3-dev python3-venv "${COMPILER}" \
    && rm -rf /var/lib/apt/lists/* /usr/local/cuda*/compat \
    && useradd --uid 10001 --user-group --no-log-init --home-dir /home/memcases memcases \
    && install --directory --mode 1777 /home/memcases /results

ENV CXX=${COMPILER} \
    PATH=/opt/tools/bin:${PATH} \
    UV_PYTHON_INSTALL_DIR=/opt/pythons

COPY docker/with-secrets.sh docker/install-tools.sh docker/tools.txt /opt/build/
RUN --mount=type=secret,id=ca --mount=type=secret,id=index \
    sh /opt/build/with-secrets.sh sh /opt/build/install-tools.sh

# As `memcases run --stack` takes it. Empty stands for every stack but `current`.
ARG STACK=
COPY docker/install-stacks.sh /opt/build/
COPY --from=locks /locks/ /opt/build/locks/
RUN --mount=type=secret,id=ca --mount=type=secret,id=index \
    sh /opt/build/with-secrets.sh sh /opt/build/install-stacks.sh "${STACK}"

# Nothing above depends on our source.
ARG CASE
# The base would refuse a driver older than its own CUDA, which we don't use.
ENV MEMCASES_CACHE=/opt/cache \
    MEMCASES_RUNTIME=local \
    MEMCASES_WHOLE_STACK=1 \
    MEMCASES_IMAGE=memcases/${CASE} \
    MEMCASES_IMAGE_CASE=${CASE} \
    MEMCASES_IMAGE_STACK=${STACK} \
    NVIDIA_DISABLE_REQUIRE=1 \
    LANG=C.UTF-8
COPY harness/memcases/ /opt/memcases/harness/memcases/
COPY cases/${CASE}/ /opt/memcases/cases/${CASE}/
COPY notebooks/ /opt/memcases/notebooks/
RUN chmod -R a+rX /opt/memcases \
    && python -m compileall -q /opt/memcases/harness \
    && python -m memcases.containers.image_setup

# Any user id can run it, so that results in a mounted folder belong to whoever mounted it.
ENV HOME=/home/memcases USER=memcases
USER 10001:10001
WORKDIR /results
EXPOSE 8888
LABEL org.opencontainers.image.title="memcases" memcases.case="${CASE}"
ENTRYPOINT ["python", "-I", "-m", "memcases.cli.image_entry"]
CMD []
