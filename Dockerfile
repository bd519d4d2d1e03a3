FROM python:3.11-slim AS build
WORKDIR /source
COPY . .
# The build compiles the kernels, so it must get the same Numba as the image.
ENV PIP_CONSTRAINT=/source/constraints.txt PIP_BUILD_CONSTRAINT=/source/constraints.txt
RUN python -m venv /opt/streamjoin \
 && /opt/streamjoin/bin/pip install --no-cache-dir '.[analytics,delta,mqtt,postgres]'

FROM python:3.11-slim
COPY --from=build /opt/streamjoin /opt/streamjoin
# A volume that is mounted at `state` takes its owner.
RUN useradd --uid 10001 --create-home streamjoin \
 && install -d -o 10001 /home/streamjoin/state
USER 10001
WORKDIR /home/streamjoin
ENV PATH=/opt/streamjoin/bin:$PATH
COPY examples examples
ENTRYPOINT ["streamjoin"]
CMD ["--help"]
