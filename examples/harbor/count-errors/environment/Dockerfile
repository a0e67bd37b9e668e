FROM debian:bookworm-slim
# Terminus types into tmux, and could not install it without a network.
RUN apt-get update && apt-get install -y --no-install-recommends tmux
WORKDIR /app
RUN printf '%s\n' 'INFO started' 'ERROR disk full' 'INFO no ERROR since' 'ERROR timed out' > server.log
