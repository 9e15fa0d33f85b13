# shellcheck shell=bash disable=SC2034,SC2154
# RabbitMQ. The TLS listener requires a client certificate. Users: guest:guest,
# and limited:limited-secret, who may read and write but not declare or delete.

prefix=$cache/rabbitmq
amqp_port=$port tls_port=$((port + 1)) dist_port=$((port + 2)) epmd_port=$((port + 3))
ports=("$amqp_port" "$tls_port" "$dist_port" "$epmd_port")
helper=epmd

erlang_flags='+sbwt none +sbwtdcpu none +sbwtdio none -start_epmd false -kernel inet_dist_use_interface {127,0,0,1}'
node_env=(
  env "PATH=$prefix/lib/rabbitmq/sbin:$prefix/bin:$PATH"
  "HOME=$dir" # holds the Erlang cookie
  LC_ALL=C.UTF-8 ERL_EPMD_ADDRESS=127.0.0.1 "ERL_EPMD_PORT=$epmd_port"
  RABBITMQ_NODENAME=settle@localhost "RABBITMQ_DIST_PORT=$dist_port"
  "RABBITMQ_CONFIG_FILE=$dir/rabbitmq.conf" "RABBITMQ_ADVANCED_CONFIG_FILE=$dir/advanced.config"
  "RABBITMQ_ENABLED_PLUGINS_FILE=$dir/plugins" "RABBITMQ_MNESIA_BASE=$dir/data"
  "RABBITMQ_LOG_BASE=$dir" RABBITMQ_LOGS=-
  "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS=$erlang_flags" "RABBITMQ_CTL_ERL_ARGS=$erlang_flags"
)

server_install() { conda_install "$prefix" 'rabbitmq-server=4'; }

server_init() {
  make_certs
  echo '[].' >"$dir/plugins"
  # Consumer timeouts are checked on each tick, by default once a minute.
  echo '[{rabbit, [{channel_tick_interval, 1000}]}].' >"$dir/advanced.config"
  cat >"$dir/rabbitmq.conf" <<CONF
listeners.tcp.1 = 127.0.0.1:$amqp_port
listeners.ssl.1 = 127.0.0.1:$tls_port
distribution.listener.interface = 127.0.0.1
ssl_options.cacertfile = $certs/ca.pem
ssl_options.certfile = $certs/server.pem
ssl_options.keyfile = $certs/server.key
ssl_options.verify = verify_peer
ssl_options.fail_if_no_peer_cert = true
definitions.import_backend = local_filesystem
definitions.local.path = $dir/definitions.json
CONF
  cat >"$dir/definitions.json" <<'JSON'
{
  "vhosts": [{"name": "/"}],
  "users": [
    {"name": "guest", "password": "guest", "tags": ["administrator"]},
    {"name": "limited", "password": "limited-secret", "tags": []}
  ],
  "permissions": [
    {"user": "guest", "vhost": "/", "configure": ".*", "write": ".*", "read": ".*"},
    {"user": "limited", "vhost": "/", "configure": "^$", "write": ".*", "read": ".*"}
  ]
}
JSON
}

server_start() {
  spawn epmd "${node_env[@]}" epmd
  # This variable makes the launcher exec the VM, so signals reach the broker itself.
  spawn server "${node_env[@]}" RUNNING_UNDER_SYSTEMD=true rabbitmq-server
}

server_ready() { grep -q 'Server startup complete' "$dir/server.log" && listening "$amqp_port" && listening "$tls_port"; }

server_env() {
  variable RABBITMQ "amqp://guest:guest@127.0.0.1:$amqp_port/"
  variable RABBITMQ_TLS "amqps://guest:guest@127.0.0.1:$tls_port/"
}

server_ctl() { exec "${node_env[@]}" rabbitmqctl "$@"; }
