#!/bin/sh
# Any language can beat: write a line to the named pipe.
trap 'echo "stopping"; exit 0' TERM
echo "beating through the pipe"
while :; do
    echo WATCHDOG=1 >"$SV_NOTIFY_PIPE"
    sleep 1
done
