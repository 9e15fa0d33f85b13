# shellcheck shell=bash disable=SC2154
# Starts and stops background processes. Each is recorded as $dir/LABEL.pid with
# its start time, so a stale record never matches a process that reused the id.

# started_at PID prints nothing for a process that has ended. A zombie with
# threads left (field 18) has not: they still hold its sockets.
started_at() { awk '{ sub(/.*\) /, "") } $1 != "Z" || $18 > 1 { print $20 }' "/proc/$1/stat" 2>/dev/null || true; }

# spawn LABEL COMMAND...: runs COMMAND in a session of its own, logging to $dir/LABEL.log.
spawn() {
  local label=$1 && shift
  : >"$dir/$label.log"
  setsid "$@" </dev/null >>"$dir/$label.log" 2>&1 9>&- &
  echo "$! $(started_at $!)" >"$dir/$label.pid"
  disown
}

running() {
  local pid since
  [[ -f $dir/$1.pid ]] && read -r pid since <"$dir/$1.pid" &&
    [[ -n $since && $(started_at "$pid") == "$since" ]]
}

# halt LABEL SIGNAL: returns once the process is gone, killing it after a minute.
halt() {
  local label=$1 signal=$2 deadline=$((SECONDS + 60)) pid children
  running "$label" || return 0
  read -r pid _ <"$dir/$label.pid"
  if [[ $signal == KILL ]]; then
    # PostgreSQL's backends lead their own process groups.
    mapfile -t children < <(pgrep -P "$pid")
    kill -KILL "$pid" "${children[@]}" 2>/dev/null || true
  else
    kill "-$signal" "$pid" 2>/dev/null || true
  fi
  while running "$label"; do
    ((SECONDS < deadline)) || kill -KILL "$pid" 2>/dev/null || true
    sleep 0.1
  done
  rm -f "$dir/$label.pid"
}

listening() { (: <>"/dev/tcp/127.0.0.1/$1") 2>/dev/null; }

# quietly COMMAND...: shows the command's output only if it fails.
quietly() {
  local output
  output=$("$@" 2>&1) || die "$1 failed: $output"
}
