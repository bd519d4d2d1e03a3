FROM python:3.11-slim AS build
WORKDIR /source
COPY . .
RUN python -m venv /opt/streamjoin \
 && /opt/streamjoin/bin/pip install --no-cache-dir --constraint constraints.txt \
    '.[analytics,delta,mqtt,postgres]'

FROM python:3.11-slim
COPY --from=build /opt/streamjoin /opt/streamjoin
# A volume that is mounted at `state` takes its owner.
RUN useradd --uid 10001 --create-home streamjoin \
 && install -d -o 10001 /home/streamjoin/state
USER 10001
WORKDIR /home/streamjoin
ENV PATH=/opt/streamjoin/bin:$PATH NUMBA_CACHE_DIR=/home/streamjoin/.kernels
# Compiles the usual kernels now, and not at each start of a container.
RUN streamjoin demo > /dev/null
COPY examples examples
ENTRYPOINT ["streamjoin"]
CMD ["--help"]
