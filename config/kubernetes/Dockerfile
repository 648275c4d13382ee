# From the project's folder: docker build -f config/kubernetes/Dockerfile -t workers:1 .

FROM python:3.13-slim AS build
COPY pyproject.toml README.md LICENSE /src/
COPY supervisord_lite /src/supervisord_lite
RUN python -m venv /opt/venv && /opt/venv/bin/pip install --no-cache-dir '/src[http]'

FROM python:3.13-slim
COPY --from=build /opt/venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH
WORKDIR /app
# Your own workers and config go here.
COPY config/examples/healthy.py config/kubernetes/supervisord-lite.toml /app/
# A number, so that the kubelet can tell that it is not root.
USER 10001:10001
EXPOSE 9000
# The array form makes the daemon PID 1, with no shell in between.
ENTRYPOINT ["supervisord-lite"]
