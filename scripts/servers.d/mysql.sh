# shellcheck shell=bash disable=SC2034,SC2154
# MariaDB, unpacked from Debian's or Ubuntu's packages: conda-forge has only its
# client. The user settle has every privilege.

prefix=$cache/mariadb
ports=($((port + 9)))
with_libs=(env "LD_LIBRARY_PATH=$prefix/usr/lib/$(uname -m)-linux-gnu:$prefix/lib/$(uname -m)-linux-gnu")
options=(--no-defaults "--basedir=$prefix/usr" "--datadir=$dir/data" --skip-name-resolve --innodb-log-file-size=32M)
client=("${with_libs[@]}" "$prefix/usr/bin/mariadb" --no-defaults -h 127.0.0.1 -P "${ports[0]}" -u settle -psettle-secret settle)

server_install() { install_once "$prefix" unpack_debs; }

# Unpacking needs no root and starts no system service.
unpack_debs() {
  command -v apt-get >/dev/null ||
    die "MariaDB is installed with apt-get, which is missing; run your own and set SETTLE_TEST_MYSQL"
  local packages=(mariadb-server-core mariadb-client-core) plan missing deb
  plan=$(apt-get --simulate --no-install-recommends install "${packages[@]}") ||
    die "apt-get cannot find MariaDB; run apt-get update"
  mapfile -t missing < <(awk '$1 == "Inst" { print $2 }' <<<"$plan")
  mkdir "$prefix" && cd "$prefix" || exit
  quietly apt-get download "${packages[@]}" "${missing[@]}"
  for deb in *.deb; do dpkg-deb --extract "$deb" .; done
  rm ./*.deb
}

server_init() {
  quietly "${with_libs[@]}" "$prefix/usr/bin/mariadb-install-db" "${options[@]}" --skip-test-db --force
  cat >"$dir/init.sql" <<'SQL'
CREATE DATABASE IF NOT EXISTS settle;
CREATE USER IF NOT EXISTS settle@'127.0.0.1' IDENTIFIED BY 'settle-secret';
GRANT ALL ON *.* TO settle@'127.0.0.1' WITH GRANT OPTION;
SQL
}

server_start() {
  spawn server "${with_libs[@]}" "$prefix/usr/sbin/mariadbd" "${options[@]}" "--user=$(id -un)" \
    --bind-address=127.0.0.1 "--port=${ports[0]}" --socket=socket "--init-file=$dir/init.sql" \
    --max-connections=300 --character-set-server=utf8mb4
}

server_ready() { "${client[@]}" -e 'SELECT 1'; }
server_env() { variable MYSQL "mysql://settle:settle-secret@127.0.0.1:${ports[0]}/settle"; }
server_ctl() { exec "${client[@]}" "$@"; }
