#!/bin/bash
# Installs mlirpipe for AArch64 in FOLDER, and runs check.py there, under qemu.
#
#   scripts/arm_python/run.sh FOLDER [the arguments of check.py]
#
# It needs Debian's qemu-user and mmdebstrap, Python 3.11 as `python`, and 6 GB of disk.
set -euo pipefail
folder=$(realpath -m "$1") project=$(realpath "$(dirname "$0")/../..")
mkdir -p "$folder"

[ -e "$folder/root" ] || mmdebstrap --arch=arm64 --variant=extract \
    --include=base-files,python3.11,libstdc++6,libgomp1,zlib1g bookworm "$folder/root"
if [ ! -e "$folder/site" ]; then
    python -m pip install --target "$folder/site" --no-compile --only-binary=:all: \
        --platform=manylinux{2014,_2_{17..36}}_aarch64 torch==2.13.0 "$project"
    # Bytecode is the same on every CPU, and is made far sooner here.
    python -m compileall -qq -x '/(tests?|_internal|include|triton|scipy)/' \
        "$folder/site" "$folder/root/usr/lib/python3.11" || true
fi

# qemu would show this machine's own file, on which torch crashes. The part is a Neoverse V1.
mkdir -p "$folder/root/proc"
printf 'processor : %d\nCPU implementer : 0x41\nCPU architecture : 8\nCPU variant : 0x1\nCPU part : 0xd40\nCPU revision : 1\n\n' \
    $(seq 0 $(($(nproc --all) - 1))) >"$folder/root/proc/cpuinfo"

# The tuner starts its workers with sys.executable, which has to be a program for this machine.
cat >"$folder/python" <<END
#!/bin/sh
export PYTHONHOME="$folder/root/usr" PYTHONEXECUTABLE="$folder/python"
exec qemu-aarch64 -L "$folder/root" "$folder/root/usr/bin/python3.11" "\$@"
END
chmod +x "$folder/python"
export QEMU_CPU=${QEMU_CPU:-max,sve=off,sme=off,pauth=off}
export PYTHONPATH="$project:$folder/site" MLIRPIPE_CACHE_DIR="$folder/cache"
exec "$folder/python" "$project/scripts/arm_python/check.py" "${@:2}"
