# docker build -t kindling-project .
# docker run --gpus all --ipc host --user "$(id -u)" -v "$PWD:/job" kindling-project \
#     kindling-project-train +experiment=NAME
#
# torch's wheel brings CUDA. The compiler is for task.compile.
FROM python:3.14-slim
RUN apt-get update && apt-get install -y --no-install-recommends g++ && rm -r /var/lib/apt/lists

# The largest download has its own layer, so that a change to the code does not repeat it.
COPY constraints.txt /project/
RUN pip install --no-cache-dir -c /project/constraints.txt torch
COPY . /project
# Add --build-arg EXTRAS=s3 for a bucket.
ARG EXTRAS=""
RUN pip install --no-cache-dir -c /project/constraints.txt "/project[$EXTRAS]"

# Runs, prepared data and downloads go to the mounted folder.
ENV HOME=/job USER=job
WORKDIR /job
CMD ["kindling-project-train"]
