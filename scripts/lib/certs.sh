# shellcheck shell=bash disable=SC2154
# Generates a CA with a server and a client certificate in $certs.

make_certs() (
  exec 8>"$certs.lock" && flock 8
  [[ ! -e $certs/client.pem ]] || exit 0
  need openssl OpenSSL
  mkdir -p "$certs" && cd "$certs" || exit
  issue_cert ca -addext basicConstraints=critical,CA:TRUE -addext keyUsage=critical,keyCertSign
  local leaf=(-CA ca.pem -CAkey ca.key -addext 'basicConstraints=critical,CA:FALSE')
  issue_cert server "${leaf[@]}" -addext extendedKeyUsage=serverAuth -addext subjectAltName=DNS:localhost,IP:127.0.0.1
  issue_cert client "${leaf[@]}" -addext extendedKeyUsage=clientAuth
)

issue_cert() {
  quietly openssl req -config /dev/null -x509 -newkey rsa:2048 -noenc -days 3650 \
    -subj "/CN=settle-$1" -keyout "$1.key" -out "$1.pem" "${@:2}"
}
