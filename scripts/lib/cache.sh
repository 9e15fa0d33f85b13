# shellcheck shell=bash
# Installs programs into the per-user cache. Sourced by the scripts beside it.

cache=${XDG_CACHE_HOME:-$HOME/.cache}/settle

say() { printf '%s\n' "$*" >&2; }
die() { say "${0##*/}: $*" && exit 1; }

# need PROGRAM ADVICE
need() { command -v "$1" >/dev/null || die "$1 is not on PATH; install $2"; }

# install_once DIR COMMAND...: runs COMMAND to fill DIR, unless an earlier run
# finished. It is safe to call from several processes at once.
install_once() (
  target=$1 && shift
  [[ ! -e $target/.installed ]] || exit 0
  need flock util-linux
  mkdir -p "${target%/*}"
  exec 8>"$target.lock" && flock 8
  [[ ! -e $target/.installed ]] || exit 0
  say "installing $target"
  rm -rf "$target"
  "$@" >&2
  touch "$target/.installed"
)

# conda_install DIR PACKAGE...
conda_install() { install_once "$1" conda_create "$@"; }

conda_create() {
  need micromamba "it from https://mamba.readthedocs.io"
  mkdir -p "$cache"
  # Concurrent runs of micromamba contend for its package cache.
  flock "$cache/micromamba.lock" micromamba create --quiet --yes --override-channels -c conda-forge -p "$@"
}
