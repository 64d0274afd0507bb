FROM python:3.12-slim-bookworm

ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /app

# First and alone, so that a change to the source does not fetch it again.
RUN pip install --no-deps --index-url https://download.pytorch.org/whl/cpu torch==2.13.0
COPY pyproject.toml README.md ./
COPY engine engine
COPY server server
RUN pip install . && useradd --uid 1000 --create-home wren && install -d -o wren /cache

USER 1000
# Models and compiled kernels both live under XDG_CACHE_HOME.
ENV XDG_CACHE_HOME=/cache WRENSERVE_HOST=0.0.0.0
VOLUME /cache
EXPOSE 8000
ENTRYPOINT ["wrenserve"]
CMD ["serve"]
