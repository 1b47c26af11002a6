#!/usr/bin/env bash
# Remake the shipped bundle: calibrate its networks, fit the thresholds, export and check.
#
#   [TRAIN=distilled|supervised] training/remake-bundle.sh DATA [MORE_VALIDATION.csv...]
#
# DATA holds a directory with a labels.csv for each training set. Further label files only help to fit the thresholds.
# With TRAIN, both networks are first trained anew by those recipes; an interrupted run is resumed.
set -euo pipefail
shopt -s extglob failglob
data_directory=${1:?Give the directory that holds idrid/, deepdrid/, rfmid2/, sustech/ and paraguay/}
shift
bundle=$(cd "$(dirname "$0")/.." && pwd)/appliance/eyepost/bundle/default.eyepost
runs=${RUNS:-runs}
labels=("$data_directory"/@(idrid|deepdrid|rfmid2|sustech|paraguay)/labels.csv)
mkdir -p "$runs"

case ${TRAIN:-} in
  "") gate=$bundle grader=$bundle ;;
  distilled) gate=$runs/distilled-gate grader=$runs/distilled-grader ;;
  supervised) gate=$runs/gate grader=$runs/grader ;;
  *) echo "TRAIN=$TRAIN is neither distilled nor supervised." >&2 && exit 2 ;;
esac

# Keeping freed memory about doubles the speed of training on a CPU with glibc.
export MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=20000000000

for run_directory in ${TRAIN:+"$grader" "$gate"}; do
  [[ -e $run_directory/network.onnx ]] || eyepost train "${labels[@]}" --recipe "${run_directory##*/}" --out "$runs"
done
eyepost calibrate "${labels[@]}" --gate "$gate" --grader "$grader" --out "$runs/calibration.json"
eyepost export "${labels[@]}" "$@" --gate "$gate" --grader "$grader" --calibration "$runs/calibration.json" \
  --name eyepost --version "${VERSION:-2.1}" --out "$bundle" --report "$runs/export.html"
