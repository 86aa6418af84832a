# shellcheck shell=dash
# apwa's script in a sandbox. A static BusyBox runs it, so the Capability's image needs no shell and no libc.
BUSYBOX=/.apwa/busybox
PIPES=/tmp/.apwa
PROBE_TRIES=30

can_connect() { nc -w 2 "$1" "$2" -e true 2>/dev/null; }
# Many pods start at once, and a tighter loop takes the CPU from the agent that is to enforce their policy.
wait_for_retry() { [ $((tries -= 1)) -gt 0 ] && sleep 0.5; }

# Usage: copy DIRECTORY COMMAND...
copy() {
  cp $BUSYBOX "$0" "$1/" || exit 1
  shift
  "$@"
}

# Usage: isolate HOST CONTROL CANARY COMMAND...
# A failed connection to CANARY proves isolation only if CONTROL, on the same HOST, accepts one before and after it.
isolate() {
  tries=$PROBE_TRIES
  while :; do
    if can_connect "$1" "$2"; then
      while can_connect "$1" "$3"; do wait_for_retry || exit 3; done
      can_connect "$1" "$2" && break
    fi
    wait_for_retry || exit 4
  done
  shift 3
  "$@"
}

# Usage: stdio PORT ID LOG COMMAND...
stdio() {
  local port=$1 id=$2 log=$3 program
  # BusyBox would prefer a program of its own with the same name.
  program=$(which "$4") || { echo "The image has no program $4." >&2; exit 127; }
  shift 4
  mkdir $PIPES && mkfifo $PIPES/in $PIPES/out || exit 1
  nc -ll -p "$port" -e $BUSYBOX sh "$0" session "$id" &
  if [ "$log" != keep ]; then exec 2>/dev/null; fi
  "$program" "$@" <>$PIPES/in 1<>$PIPES/out &
  # The server's exit code must not be mistaken for the exit codes 3 and 4 of `isolate`.
  wait $! || exit 1
}

# Usage: http PORT ID SERVER_PORT. It listens once the server does, which may be on either loopback address alone.
http() {
  while :; do
    for host in 127.0.0.1 ::1; do can_connect $host "$3" && break 2; done
    sleep 0.1
  done
  nc -ll -p "$1" -e $BUSYBOX sh "$0" session "$2" "$host" "$3" &
  wait $!
}

# Usage: session ID [HOST PORT]. One connection from a worker, which opens with "ID VERB [PATH]".
# dd and not cat, whose sendfile can hold a pipe's lock while it waits for the socket.
session() {
  exec 2>/dev/null
  read -r id verb path && [ "$id" = "$1" ] || exit 1
  path=/workspace/$path
  case $verb in
    put) echo ok && mkdir -p "${path%/*}" && dd of="$path" bs=64k && echo ok ;;
    get) if [ -f "$path" ]; then stat -L -c %s "$path" && dd if="$path" bs=64k; else echo none; fi ;;
    mcp)
      echo ok
      [ $# = 1 ] || exec nc "$2" "$3"
      dd if=$PIPES/out bs=64k &
      dd of=$PIPES/in bs=64k
      kill $! ;;
  esac
}

trap 'exit 143' TERM
"$@"
