# shellcheck shell=bash
# Steady writes, and the judgement of what became of them. Sourced, with the ASOF_* variables
# of a client set.

# One producer sends 50 numbered records a second, over six partitions.
start_writes() {
  asof topic create events --partitions 6 --timeout 60s
  {
    local number=0
    while [[ ! -e $WORK/enough ]]; do
      for _ in 1 2 3 4 5; do echo "{\"n\":\"$((++number))\"}"; done
      sleep 0.1
    done
  } | tee "$WORK/sent" |
    asof produce events --key-field n --json --timeout 30s >"$WORK/acknowledged" 2>"$WORK/producer.log" &
  PRODUCER=$!
  expect_progress
}

has_acknowledged() {
  (($(wc -l <"$WORK/acknowledged") >= $1))
}

# Waits for everything sent so far, and a little more, to be acknowledged.
expect_progress() {
  eventually 10 test -s "$WORK/sent"
  eventually 60 has_acknowledged $(($(wc -l <"$WORK/sent") + 25))
}

leader() {
  asof offsets events --json --timeout 30s | jq -es '.[0].leader'
}

# The log must hold exactly the records sent, each once, at the offset that was acknowledged.
finish_writes() {
  touch "$WORK/enough"
  wait "$PRODUCER" || fail "the producer failed: $(cat "$WORK/producer.log")"
  ! grep -iE 'error|warn|refused|unknown' "$WORK/producer.log" || fail "the producer saw trouble"
  jq -r '"\(.partition) \(.offset)"' "$WORK/acknowledged" | paste -d ' ' - "$WORK/sent" |
    sort >"$WORK/expected"
  expect_history
  step "all $(wc -l <"$WORK/sent") records are where they were acknowledged, once each"
}

expect_history() {
  asof consume events --to-end --json --timeout 60s |
    jq -r '"\(.partition) \(.offset) \(.value)"' | sort >"$WORK/found"
  diff "$WORK/expected" "$WORK/found" >"$WORK/difference" ||
    fail "the log differs from what was acknowledged: $(head "$WORK/difference")"
}

expect_strangers_refused() {
  local said
  ! said=$(env -u ASOF_USER -u ASOF_PASSWORD -u ASOF_PASSWORD_FILE asof topic list 2>&1) ||
    fail "a client without a password was served"
  grep -qiE 'credentials|password|authenticat' <<<"$said" || fail "a stranger was told: $said"
}
