# shellcheck shell=bash disable=SC2034,SC2154
# PostgreSQL with its default durability. The user settle is a superuser.

prefix=$cache/postgres
as_owner=()
if ((UID == 0)); then
  # PostgreSQL refuses to run as root, and other users cannot read root's home.
  prefix=/var/cache/settle/postgres
  as_owner=(setpriv --reuid=nobody "--regid=$(id -g nobody)" --clear-groups)
fi
ports=($((port + 8)))
stop_signal=INT
discard_signal=QUIT # SIGKILL would leave shared memory behind
url=postgres://settle:settle-secret@127.0.0.1:${ports[0]}/postgres

server_install() { conda_install "$prefix" postgresql; }

server_init() {
  mkdir "$dir/data"
  echo settle-secret >"$dir/password"
  ((UID != 0)) || chown nobody "$dir/data" "$dir/password"
  cd "$dir" || exit
  "${as_owner[@]}" test -w "$dir/data" ||
    die "PostgreSQL runs as nobody, who cannot reach $dir; set SETTLE_SERVERS_DIR to a directory under /tmp"
  quietly "${as_owner[@]}" "$prefix/bin/initdb" -D "$dir/data" -U settle -A scram-sha-256 \
    "--pwfile=$dir/password" --encoding=UTF8 --no-locale --no-sync
}

server_start() {
  # No server is running, but PostgreSQL takes an unreaped one for alive.
  rm -f "$dir/data/postmaster.pid"
  spawn server "${as_owner[@]}" "$prefix/bin/postgres" -D "$dir/data" -p "${ports[0]}" \
    -c listen_addresses=127.0.0.1 -c unix_socket_directories= -c max_connections=300
}

server_ready() { "$prefix/bin/pg_isready" -d "$url"; }
server_env() { variable POSTGRES "$url?sslmode=disable"; }
server_ctl() { exec "$prefix/bin/psql" --no-psqlrc -d "$url" "$@"; }
