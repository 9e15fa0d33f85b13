# shellcheck shell=bash disable=SC2034,SC2154
# Apache Kafka, one KRaft node, with ACLs on. The plain and mutual TLS listeners
# give full rights. The SASL listener knows admin:admin-secret, a super user, and
# limited:limited-secret, who has no rights until granted some. OAUTHBEARER takes
# an unsigned token whose subject is the user.

version=4.4.0
prefix=$cache/kafka-$version
plain_port=$((port + 4)) tls_port=$((port + 5)) sasl_port=$((port + 6)) controller_port=$((port + 7))
ports=("$plain_port" "$tls_port" "$sasl_port" "$controller_port")

java=(java -cp "$prefix/libs/*" -Djava.net.preferIPv4Stack=true -XX:-UsePerfData)
tool=("${java[@]}" -Xmx256m -XX:+UseSerialGC -XX:TieredStopAtLevel=1 -Dorg.slf4j.simpleLogger.defaultLogLevel=error)

server_install() {
  need java "a JDK, version 17 or later"
  install_once "$prefix" fetch_jars
}

fetch_jars() {
  need mvn "Apache Maven"
  mkdir "$prefix"
  cp "$scripts/servers.d/kafka.pom.xml" "$prefix/pom.xml"
  mvn --quiet --batch-mode -f "$prefix/pom.xml" "-Dkafka.version=$version" \
    dependency:copy-dependencies -DincludeScope=runtime "-DoutputDirectory=$prefix/libs"
}

server_init() {
  make_certs
  cat "$certs/server.key" "$certs/server.pem" >"$dir/keystore.pem"
  cat "$scripts/servers.d/kafka.properties" - >"$dir/server.properties" <<CONF

controller.quorum.voters=1@127.0.0.1:$controller_port
listeners=PLAINTEXT://127.0.0.1:$plain_port,TLS://127.0.0.1:$tls_port,SASL://127.0.0.1:$sasl_port,CONTROLLER://127.0.0.1:$controller_port
log.dirs=$dir/data
ssl.keystore.location=$dir/keystore.pem
ssl.truststore.location=$certs/ca.pem
CONF
  local user bits scram=()
  for user in admin limited; do
    for bits in 256 512; do scram+=(--add-scram "SCRAM-SHA-$bits=[name=$user,password=$user-secret]"); done
  done
  quietly "${tool[@]}" kafka.tools.StorageTool format -c "$dir/server.properties" \
    "--cluster-id=$(openssl rand -base64 16 | tr '+/' 'ab' | tr -d =)" "${scram[@]}"
}

server_start() {
  spawn server "${java[@]}" -Xms256m -Xmx1g -Dorg.slf4j.simpleLogger.showDateTime=true \
    -Dorg.slf4j.simpleLogger.dateTimeFormat=HH:mm:ss.SSS kafka.Kafka "$dir/server.properties"
}

server_ready() { grep -q 'Kafka Server started' "$dir/server.log"; }

server_env() {
  variable KAFKA "kafka://127.0.0.1:$plain_port"
  variable KAFKA_TLS "kafka://127.0.0.1:$tls_port"
  variable KAFKA_SASL "kafka://127.0.0.1:$sasl_port"
}

# A short name gets --bootstrap-server added; a class name gets its arguments as given.
server_ctl() {
  local -A classes=(
    [acls]=AclCommand [configs]=ConfigCommand [features]=FeatureCommand [topics]=TopicCommand
    [get-offsets]=GetOffsetShell [delete-records]=DeleteRecordsCommand [groups]=GroupsCommand
    [console-producer]=ConsoleProducer [console-consumer]=consumer.ConsoleConsumer
    [console-share-consumer]=consumer.ConsoleShareConsumer
    [consumer-groups]=consumer.group.ConsumerGroupCommand [share-groups]=consumer.group.ShareGroupCommand
  )
  [[ ${1:-} != *.* ]] || exec "${tool[@]}" "$@"
  [[ -n ${1:-} && -n ${classes[$1]:-} ]] || die "name a Kafka tool by its Java class or as one of: ${!classes[*]}"
  exec "${tool[@]}" "org.apache.kafka.tools.${classes[$1]}" --bootstrap-server "127.0.0.1:$plain_port" "${@:2}"
}
