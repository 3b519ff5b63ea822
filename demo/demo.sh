#!/usr/bin/env bash
# Takes a small fleet on loopback through request, sign, accept and revoke, with
# the fleetpki on PATH. All that it writes is in one temporary directory.
set -euo pipefail

# Bounds a wait that has gone wrong, in seconds.
readonly patience=120
program=$(command -v fleetpki) || { echo "demo: fleetpki is not on PATH; run 'make demo'" >&2; exit 1; }
PATH=$(cd "$(dirname "$program")" && pwd):$PATH

# The user's own settings must not lead a command to a real fleet.
unset "${!FLEETPKI_@}"
export FLEETPKI_DIR=authority

clean_up() {
  trap '' HUP INT PIPE TERM
  local job
  # Their data is about to go, so there is nothing to stop gracefully for.
  for job in $(jobs -pr); do kill -KILL "$job" || true; done
  wait
  rm -rf "$work"
}

work=
trap 'clean_up 2>/dev/null' EXIT
trap 'exit 129' HUP
trap 'exit 130' INT
trap 'exit 141' PIPE
trap 'exit 143' TERM
work=$(mktemp -d "${TMPDIR:-/tmp}/fleetpki-demo.XXXXXX")
cd "$work"
work=$PWD

say() { printf '\n# %s\n' "$*"; }

run() {
  printf '$ %s\n' "$*"
  "$@"
}

# into FILE COMMAND... is run, with the output saved.
into() {
  printf '$ (umask 077; %s > %s)\n' "${*:2}" "$1"
  (umask 077; "${@:2}" >"$1")
}

# start NAME COMMAND... runs it in the background, with its output in NAME.out and NAME.log.
start() {
  printf '$ %s &\n' "${*:2}"
  "${@:2}" >"$1.out" 2>"$1.log" &
}

# await NAME COMMAND... repeats the command until it succeeds, while NAME, the latest job, lives.
await() {
  local deadline=$((SECONDS + patience))
  until "${@:2}" >/dev/null 2>&1; do
    if ((SECONDS > deadline)) || ! kill -0 $! 2>/dev/null; then
      echo "demo: $1 did not get ready; its log follows" >&2
      cat "$1.log" >&2
      exit 1
    fi
    sleep 0.1
  done
}

# serve NAME LAST COMMAND... starts a server, and shows its banner up to the line LAST.
serve() {
  start "$1" "${@:3}"
  await "$1" grep "$2" "$1.out"
  sed "/$2/q" "$1.out"
}

# port NAME LABEL prints a port from a server's banner.
port() { sed -n "s/^ *$2 .*:\([0-9]*\)$/\1/p" "$1.out"; }

# request KIND NAME FRONTEND FLAG... starts a host, and returns once its key waits.
request() {
  start "$2" fleetpki bootstrap "$1" --name "$2" --server "localhost:$(port "$3" 'Puppet CA API')" --fingerprint "$root" "${@:4}"
  hosts+=($!)
  await "$2" fleetpki show "$2"
}

say "An authority, with a new CA, on free ports."
serve authority gRPC fleetpki serve --init --key-type ec-p256 --listen 127.0.0.1:0 --grpc-listen 127.0.0.1:0
root=$(fleetpki ca fingerprint)

say "Two frontends. Each mirrors into a plain directory, in place of a Salt master's."
for master in master1 master2; do
  mkdir -p "$master"/pki/minions{,_pre,_denied,_rejected} "$master/cache"
  into "$master.token" fleetpki token create --role frontend --name "$master" --alt-name localhost
  serve "$master" 'Puppet CA API' fleetpki frontend --dir "$master/frontend" --authority "127.0.0.1:$(port authority gRPC)" \
    --token-file "$master.token" --listen 127.0.0.1:0 --salt-pki-dir "$master/pki" --salt-cache-dir "$master/cache" --salt-sock-dir "$master/sock"
done

say "Three hosts ask, through either frontend: web1 and web2 for Puppet, db1 for Salt."
hosts=()
request puppet web1 master1 --ssldir web1/ssl --key-type rsa-2048
request puppet web2 master2 --ssldir web2/ssl --key-type rsa-2048
request salt db1 master1 --pki-dir db1/pki
run fleetpki list

say "An admin decides, once for all masters."
run fleetpki sign web1 web2
run fleetpki accept db1 --wait
run ls master1/pki/minions master2/pki/minions

say "The hosts were waiting, and now have their files."
for host in "${hosts[@]}"; do wait "$host"; done
cat web1.out web2.out db1.out

say "A revocation returns once both frontends enforce it."
run fleetpki revoke web2

say "No Salt master runs here to cut db1 off. So this one is recorded and mirrored, but fails, and says why."
run fleetpki revoke db1 && exit 1
run ls master1/pki/minions_rejected master2/pki/minions_rejected
run fleetpki list --all
run fleetpki status

say "All of it is in the log."
run fleetpki audit db1
run fleetpki audit verify
