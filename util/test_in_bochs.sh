#!/bin/bash
# Runs the C++ tests on an emulated Sapphire Rapids, which has AVX-VNNI, AVX-512 and AMX.
#
# It needs Debian's bochsbios, busybox-static, isolinux, syslinux-common, vgabios and xorriso, or their like, and:
#
# - Linux 5.16 or later, such as Debian's linux-image-cloud-amd64: $LINUX, else bochs/vmlinuz in the cache, else /boot.
# - Bochs 3.0, patched: $BOCHS, else bochs/bin/bochs in the cache, else the PATH. To build it, in its source folder:
#
#     /path/to/test_in_bochs.sh --patch
#     CFLAGS=-O2 CXXFLAGS=-O2 ./configure --with-nogui --enable-x86-64 --enable-avx --enable-evex --enable-amx \
#       --enable-all-optimizations --disable-plugins --disable-docbook
#     make bochs && install -D bochs ~/.cache/model-modifier/bochs/bin/bochs
#
# $BOCHS_TIMEOUT is the time limit in seconds (default: 3600).
set -euo pipefail

usage() { echo "usage: $0 BINARY [ARGS...], where BINARY is a statically linked native_tests"; }
fail() { echo "${0##*/}: $*" >&2; exit 1; }

# edit FILE SED_SCRIPT
edit() {
  sed -i.before "$2" "$1"
  if cmp -s "$1" "$1.before"; then fail "$1 does not match; run --patch once, on the source of Bochs 3.0"; fi
}

# Corrects faults of Bochs 3.0 in what the tests use.
patch_bochs() {
  [ -f cpu/avx/amx.cc ] || fail "run --patch in the source folder of Bochs 3.0"
  # TDPBUSD and its relatives must sign-extend their signed bytes.
  edit cpu/avx/amx.cc 's/Bit32s(\([xy]byte\)/Bit8s(\1/g'
  # VCVTNE2PS2BF16 reads past the end of its first source.
  edit cpu/avx/avx512_bf16.cc 's/bfloat16(op1.vmm32u(n));/bfloat16(op1.vmm32u(n - DWORD_ELEMENTS(len)));/'
  # XSAVE swaps the tiles' heights and widths, keeps half of their rows, and skips the tiles when they are in use.
  edit cpu/xsave.cc 's/\[n\].rows;/[n].bytes_per_row;/; t; s/\[n\].bytes_per_row;/[n].rows;/'
  edit cpu/xsave.cc 's/row < BX_TILE_REGISTERS/row < BX_TILE_MAX_ROWS/'
  edit cpu/xsave.cc 's/tile_use_tracker == 0/tile_use_tracker != 0/'
  # With AMX enabled, the instruction cache misses some of the writes with which Linux patches its own code.
  edit cpu/icache.h '/if (line_mask > mask) break;/d'
  # Linux needs XFD for AMX: a CPUID bit, two MSRs, and a fault on a thread's first use of a tile.
  edit cpu/cpuid.cc '/BX_ISA_XSAVES))/{n; s/eax |= (1<<3);/eax |= (1<<3) | (1<<4);/}'
  edit cpu/msr.cc '/^#include "msr.h"/a Bit64u xfd[2];
    /::handle_unknown_rdmsr/{n; s|{|{ if (index / 2 == 0x1c4 / 2) { *msr = xfd[index % 2]; return true; }|}
    /::handle_unknown_wrmsr/{n; s|{|{ if (index / 2 == 0x1c4 / 2) { xfd[index % 2] = val_64; return true; }|}'
  edit cpu/avx/amx.cc '/^#include "amx.h"/a extern Bit64u xfd[2];
    /::check_tile(\|::TILEZERO/{n; s|{|{ if (xfd[0]) { xfd[1] = xfd[0]; exception(BX_NM_EXCEPTION, 0); }|}'
}

# first_of WHAT_TO_INSTALL FILE... prints the full path of the first file that can be read.
first_of() {
  for file in "${@:2}"; do
    if [ -f "$file" ] && [ -r "$file" ]; then realpath "$file"; return; fi
  done
  fail "install $1 (looked for: ${*:2})"
}

is_static() { [[ $(readelf --program-headers "$1" 2>/dev/null) =~ LOAD|INTERP && $BASH_REMATCH == LOAD ]]; }

case "${1:-}" in
  -h | --help) usage; exit 0 ;;
  --patch) patch_bochs; exit 0 ;;
  '') usage >&2; exit 2 ;;
esac
binary=$1
shift

cache=${XDG_CACHE_HOME:-$HOME/.cache}/model-modifier/bochs
limit=${BOCHS_TIMEOUT:-3600}
bochs_files=("$cache/bin/bochs" "$(command -v bochs || true)")
linux_files=("$cache/vmlinuz" "$(printf '%s\n' /boot/vmlinuz-* | sort -V | tail -1)")
bochs=$(first_of "Bochs as the top of $0 says, or set BOCHS" "${BOCHS:-${bochs_files[@]}}")
linux=$(first_of "linux-image-cloud-amd64, or set LINUX to a kernel image" "${LINUX:-${linux_files[@]}}")
bios=$(first_of bochsbios /usr/{,local/}share/bochs/BIOS-bochs-latest)
vga_bios=$(first_of vgabios /usr/share/vgabios/vgabios.bin /usr/{,local/}share/bochs/VGABIOS-lgpl-latest{,.bin})
isolinux=$(first_of isolinux /usr/{lib/ISOLINUX,share/syslinux}/isolinux.bin)
ldlinux=$(first_of syslinux-common /usr/{lib/syslinux/modules/bios,share/syslinux}/ldlinux.c32)
command -v xorriso >/dev/null || fail "install xorriso"
command -v readelf >/dev/null || fail "install binutils"
busybox=$(command -v busybox) && is_static "$busybox" || fail "install busybox-static"
is_static "$binary" || fail "$binary is not a statically linked program; build it with -DCMAKE_EXE_LINKER_FLAGS=-static"

scratch=$(mktemp -d)
trap 'kill $(jobs -p) 2>/dev/null || true; wait; rm -rf "$scratch"' EXIT
trap 'exit 130' HUP INT TERM
mkdir -p "$scratch"/{cd,root/{dev,proc,tmp}}
cp "$binary" "$scratch/root/tests"
cp "$busybox" "$scratch/root/busybox"
cd "$scratch"

# The first serial port is Linux's console, and the second takes the tests' output.
cat >root/init <<END
#!/busybox sh
/busybox mount -t devtmpfs dev /dev
/busybox mount -t proc proc /proc
/busybox stty -F /dev/ttyS1 115200 -opost
/tests ${*@Q} >/dev/ttyS1 2>&1
echo "<2>tests exited with status \$?." >/dev/kmsg
/busybox reboot -f
END
chmod +x root/*
(cd root && find . | ./busybox cpio -o -H newc 2>/dev/null) >cd/initrd

options=(
  console=ttyS0,115200 quiet mitigations=off cryptomgr.notests
  reboot=t panic=-1     # A reboot or a panic ends in a triple fault, which stops Bochs.
  acpi=off              # Bochs fails to return from the system management interrupt that enables ACPI.
  clearcpuid=580        # FSRM. Bochs has it with fast strings disabled, which breaks Linux's memmove.
  tsc_early_khz=100000  # The clock runs at ips, below, whatever CPUID says.
)
cp "$isolinux" "$ldlinux" cd/
cp "$linux" cd/linux
echo "default linux initrd=initrd ${options[*]}" >cd/isolinux.cfg
xorriso -report_about SORRY -as mkisofs -o cd.iso -b isolinux.bin -no-emul-boot -boot-load-size 4 -boot-info-table cd \
  2>xorriso.log || fail "xorriso failed: $(<xorriso.log)"

cat >bochsrc <<END
display_library: nogui
cpu: model=sapphire_rapids, ips=100000000, reset_on_triple_fault=0
memory: guest=512, host=512
romimage: file="$bios", options=fastboot
vgaromimage: file="$vga_bios"
ata0-master: type=cdrom, path=cd.iso, status=inserted
boot: cdrom
com1: enabled=1, mode=file, dev=console.log
com2: enabled=1, mode=file, dev=tests.log
speaker: enabled=0
panic: action=fatal
# Bochs can deadlock if its timer signal arrives while it logs.
info: action=ignore
error: action=ignore
END

touch console.log tests.log
timeout --foreground --signal=KILL "$limit" "$bochs" -q -f bochsrc </dev/null >bochs.log 2>&1 &
emulator=$!
tail -n +1 -f --pid=$emulator tests.log &
status=0
wait $emulator 2>/dev/null || status=$?
wait

if ! result=$(grep -ao 'tests exited with status [0-9]*\.' console.log); then
  tail -n 20 bochs.log console.log >&2
  [ $status != 137 ] || fail "the tests did not end in $limit seconds; name fewer paths, or raise BOCHS_TIMEOUT"
  fail "the emulator stopped before the tests ended; check that Bochs is patched and configured as the top of $0 says"
fi
[[ $result == *' 0.' ]] || { grep -a 'tests\[' console.log >&2 || true; fail "the ${result%.}"; }
! grep -q 'cannot run it' tests.log || fail "a path was skipped; check that Bochs and Linux are as the top of $0 says"
grep -q '^[1-9][0-9]* passed, 0 failed' tests.log || fail "no test ran; check the names of the paths"
