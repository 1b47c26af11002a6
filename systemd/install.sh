#!/usr/bin/env bash
# Install or upgrade Eyepost as a service. Settings and data are never overwritten.
set -euo pipefail

print_usage() {
  cat <<USAGE
Usage: install.sh [--wheelhouse DIR] [--gpu] [--kiosk] [--root DIR]
       install.sh --make-wheelhouse DIR [--gpu]

  --wheelhouse DIR       install from DIR, with no network
  --make-wheelhouse DIR  fill DIR for --wheelhouse; run it on the same kind of machine, with a network
  --gpu                  add pycuda, and use JetPack's TensorRT
  --kiosk                also show the page on the attached screen
  --root DIR             put the files under DIR and start nothing, to inspect them

PYTHON names the interpreter, 3.12 to 3.14. The default is python3.
USAGE
}

exit_with_error() {
  echo "$1" >&2
  exit 1
}

script_directory=$(cd "$(dirname "$0")" && pwd)
python=${PYTHON:-python3}
wheelhouse="" output_wheelhouse="" extra="" kiosk="" root=""
while (($#)); do
  case $1 in
    --wheelhouse) wheelhouse=${2:?needs a directory}; shift ;;
    --make-wheelhouse) output_wheelhouse=${2:?needs a directory}; shift ;;
    --root) root=$(realpath --canonicalize-missing "${2:?needs a directory}"); shift ;;
    --gpu) extra="[jetson]"; PATH=/usr/local/cuda/bin:$PATH ;;
    --kiosk) kiosk=yes ;;
    -h | --help) print_usage; exit ;;
    *) print_usage >&2; exit 2 ;;
  esac
  shift
done
constraints=(--constraint "$script_directory/constraints.txt")

"$python" -c 'import sys; sys.exit(not (3, 12) <= sys.version_info[:2] <= (3, 14))' ||
  exit_with_error "$python is not Python 3.12 to 3.14. Name one that is, as in: sudo PYTHON=python3.14 $0"

if [[ $output_wheelhouse ]]; then
  "$python" -m pip wheel "${constraints[@]}" --wheel-dir "$output_wheelhouse" "$script_directory/..$extra"
  cp -r "$script_directory" "$output_wheelhouse/"
  name=$(basename "$output_wheelhouse")
  echo "On the device, run: sudo bash $name/systemd/install.sh --wheelhouse $name${extra:+ --gpu}"
  exit
fi
[[ $root || $EUID == 0 ]] || exit_with_error "Run this as root."

# Each release has its own directory and is activated by one rename, so a power cut leaves the previous one intact.
umask 022
mkdir -p "$root/opt/eyepost"
release=$(mktemp -d "$root/opt/eyepost/release-XXXXXX")
trap 'rm -r "$release"' EXIT
chmod 755 "$release"
"$python" -m venv ${extra:+--system-site-packages} "$release"
if [[ $wheelhouse ]]; then
  "$release/bin/pip" install --quiet "${constraints[@]}" --no-index --find-links "$wheelhouse" "eyepost$extra"
else
  "$release/bin/pip" install --quiet "${constraints[@]}" "$script_directory/..$extra"
fi
"$release/bin/eyepost" bundle show
sync -f "$release"
trap - EXIT
previous_release=$(readlink "$root/opt/eyepost/current" || true)
ln -sfn "$(basename "$release")" "$root/opt/eyepost/next"
mv -T "$root/opt/eyepost/next" "$root/opt/eyepost/current"
for old_release in "$root"/opt/eyepost/release-*; do
  [[ $old_release == "$release" || $(basename "$old_release") == "$previous_release" ]] || rm -r "$old_release"
done

install_file() { install -D -m 644 "$script_directory/$1" "$root$2"; }
install_file eyepost.service /etc/systemd/system/eyepost.service
install_file eyepost-kiosk.service /etc/systemd/system/eyepost-kiosk.service
install_file eyepost.sysusers.conf /etc/sysusers.d/eyepost.conf
install_file eyepost.tmpfiles.conf /etc/tmpfiles.d/eyepost.conf
install_file 99-eyepost.rules /etc/udev/rules.d/99-eyepost.rules
install_file 50-eyepost.polkit.rules /etc/polkit-1/rules.d/50-eyepost.rules
[[ -e $root/etc/udisks2/mount_options.conf ]] || install_file mount_options.conf /etc/udisks2/mount_options.conf
[[ -e $root/etc/eyepost/eyepost.toml ]] || install_file eyepost.toml /etc/eyepost/eyepost.toml
mkdir -p "$root/usr/local/bin"
ln -sfn /opt/eyepost/current/bin/eyepost "$root/usr/local/bin/eyepost"
# A Jetson's kernel may lack exFAT. `mount -t exfat`, which udisks calls, finds the FUSE driver only by this name.
if [[ -x $root/sbin/mount.exfat-fuse && ! -e $root/sbin/mount.exfat ]] &&
  ! { grep -qw exfat "$root/proc/filesystems" || modinfo --basedir "$root/" exfat; } &>/dev/null; then
  ln -s mount.exfat-fuse "$root/sbin/mount.exfat"
fi
[[ ! $root ]] || exit 0

systemd-sysusers eyepost.conf
systemd-tmpfiles --create eyepost.conf
usermod --append --groups dialout,video,render eyepost
if systemctl is-active --quiet systemd-udevd; then # it is not, in a container
  udevadm control --reload
  udevadm trigger --subsystem-match=tty
fi
systemctl daemon-reload
systemctl enable eyepost.service ${kiosk:+eyepost-kiosk.service}
systemctl restart eyepost.service ${kiosk:+eyepost-kiosk.service}
echo "Eyepost is running. Check it with:"
echo "  sudo -u eyepost eyepost doctor --data /var/lib/eyepost --config /etc/eyepost/eyepost.toml"
