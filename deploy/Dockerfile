# From the repository's root:
#   docker build -f deploy/Dockerfile -t trainstat .
#   docker build -f deploy/Dockerfile -t trainstat-torch --build-arg EXTRAS=demo,torch .
FROM python:3.12-slim

ARG EXTRAS=demo
COPY . /source
RUN pip install --no-cache-dir "/source[${EXTRAS}]" && useradd --uid 10001 --create-home trainstat
COPY examples/train.py /examples/train.py

# A number, so that Kubernetes can verify runAsNonRoot.
USER 10001
WORKDIR /home/trainstat
# The container's own loopback cannot be scraped. Publishing the port decides who can reach it.
ENV TRAINSTAT_HOST=0.0.0.0 PYTHONUNBUFFERED=1
EXPOSE 23640
ENTRYPOINT ["trainstat"]
CMD ["serve"]
