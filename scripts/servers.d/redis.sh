# shellcheck shell=bash disable=SC2034,SC2154
# Redis, with an append-only file so that its data outlives a restart.

prefix=$cache/redis
ports=($((port + 10)))
client=("$prefix/bin/redis-cli" -h 127.0.0.1 -p "${ports[0]}")

server_install() { conda_install "$prefix" redis-server; }
server_init() { mkdir "$dir/data"; }

server_start() {
  spawn server "$prefix/bin/redis-server" --bind 127.0.0.1 --port "${ports[0]}" --dir "$dir/data" --save '' --appendonly yes
}

server_ready() { [[ $("${client[@]}" ping) == PONG ]]; }
server_env() { variable REDIS "redis://127.0.0.1:${ports[0]}/0"; }
server_ctl() { exec "${client[@]}" "$@"; }
