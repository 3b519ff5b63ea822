#!/usr/bin/env bash
# Builds packages and archives. `make dist` runs it, and explains its variables.
set -euo pipefail
umask 022

die() {
  echo "make dist: $*" >&2
  exit 1
}

# build OUTPUT [FLAG]...
build() {
  go build -trimpath -buildvcs=auto -o "$1" "${@:2}" -ldflags "-s -w $STAMP" ./cmd/fleetpki
}

# package FORMAT
package() (
  cd "$stage"
  glibc=$(grep -aoE 'GLIBC_2\.[0-9]+' fleetpki | sort -V | tail -n 1)
  VERSION=$version ARCH=$(go env GOHOSTARCH) GLIBC=${glibc#GLIBC_} \
    "$NFPM" package --config nfpm.yaml --packager "$1" --target "$out"
)

# archive OS/ARCH
archive() (
  export CGO_ENABLED=0 GOOS=${1%/*} GOARCH=${1#*/}
  name=fleetpki_${version#v}_${GOOS}_$GOARCH
  echo "building $name" >&2
  mkdir "$work/$name"
  build "$work/$name/fleetpki$(go env GOEXE)"
  cp -R "$stage"/{LICENSE,*.md,docs,packaging,man1,completions} "$work/$name"
  cd "$work"
  if [[ $GOOS == windows ]]; then
    zip -qrX "$out/$name.zip" "$name"
  else
    tar --owner=0 --group=0 --numeric-owner -czf "$out/$name.tar.gz" "$name"
  fi
)

read -ra formats <<<"$FORMATS"
read -ra platforms <<<"$PLATFORMS"
[[ -n ${formats[*]-}${platforms[*]-} ]] || die "FORMATS and PLATFORMS are both empty, so there is nothing to build"
[[ $PLATFORMS != *windows/* ]] || command -v zip >/dev/null || die "the archive for Windows needs zip; install it, or narrow PLATFORMS"

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
stage=$work/stage out=$work/out
mkdir "$stage" "$out"

if ((${#formats[@]})); then
  [[ $(go env GOHOSTOS) == linux ]] || die "packages are built on Linux; for archives alone, pass FORMATS="
  [[ $PAM_HEADERS == 1 ]] || die "packages need cgo, a C compiler and PAM's headers (libpam0g-dev, pam-devel); for archives alone, pass FORMATS="
  build "$stage/fleetpki" -tags pam
else
  CGO_ENABLED=0 build "$stage/fleetpki"
fi

# The files are named after what the binary itself says.
read -r _ version _ < <("$stage/fleetpki" version)
[[ $version == v[0-9]* ]] || die "the version would be $version; build in a Git clone, or pass one such as RELEASE=v1.2.3"

cp -R LICENSE README.md CHANGELOG.md CONTRIBUTING.md SECURITY.md docs packaging/{nfpm.yaml,config,scripts,systemd} "$stage"
# The manual links to the rules by this path.
mkdir -p "$stage/packaging/prometheus"
cp packaging/prometheus/alerts.yml "$stage/packaging/prometheus"
"$stage/fleetpki" manual "$stage"
gzip -9n "$stage"/man1/*
chmod -R u=rwX,go=rX "$stage"

for format in ${formats[@]+"${formats[@]}"}; do package "$format"; done
for platform in ${platforms[@]+"${platforms[@]}"}; do archive "$platform"; done

(cd "$out" && sha256sum fleetpki* >SHA256SUMS)
mkdir -p "$DIST"
mv "$out"/* "$DIST"
cat "$DIST/SHA256SUMS"
