#!/bin/sh
# Print this process's id, the signals that it ignores and its arguments, and exit with 7.
echo $$
grep SigIgn /proc/$$/status
printf "[%s]" "$@"
exit 7
