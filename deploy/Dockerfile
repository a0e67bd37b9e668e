# One image for all of stream-rl's services. PyPI's torch runs on a CPU, and on a GPU if the container is given one.
FROM python:3.11.13-slim-bookworm

# Triton compiles its kernels' launchers as it runs, so a learner on a GPU needs a C compiler.
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*

ENV PIP_NO_CACHE_DIR=1 UV_NO_CACHE=1 UV_COMPILE_BYTECODE=1
WORKDIR /src
COPY pyproject.toml constraints.txt README.md LICENSE ./
RUN python -m venv /opt/venv
RUN /opt/venv/bin/pip install --constraint constraints.txt uv
# With TORCH=cpu, torch comes from PyTorch's own index, without CUDA's libraries.
ARG TORCH
# The dependencies get a layer of their own, so a change to the source does not download torch again.
RUN /opt/venv/bin/uv pip install --python /opt/venv --constraint constraints.txt -r pyproject.toml --extra monitor --extra s3 --extra mcp --extra tensorboard --extra wandb ${TORCH:+--torch-backend=$TORCH}
COPY stream_rl stream_rl
RUN /opt/venv/bin/uv pip install --python /opt/venv --no-deps .

# A new volume takes its owner from the folder that it is mounted on.
RUN useradd --uid 10001 --create-home stream && install -d -o stream -g stream /data /data/run /data/cache \
    && install -d -m 700 -o stream -g stream /data/spool
USER 10001
ENV PATH=/opt/venv/bin:$PATH
WORKDIR /data
ENTRYPOINT ["stream-rl"]
CMD ["--help"]
