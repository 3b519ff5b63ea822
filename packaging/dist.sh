#!/usr/bin/env bash
# Builds packages, archives and images. `make dist` runs it, and explains its variables.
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
  cp -R "$stage"/{LICENSE,*.md,docs,integrations,packaging,man1,completions} "$work/$name"
  cd "$work"
  if [[ $GOOS == windows ]]; then
    zip -qrX "$out/$name.zip" "$name"
  else
    tar --owner=0 --group=0 --numeric-owner -czf "$out/$name.tar.gz" "$name"
  fi
)

# image linux/ARCH
# The image has no base: it holds the static binary, its user, and the public CAs for PostgreSQL and OIDC issuers.
image() (
  export CGO_ENABLED=0 GOOS=linux GOARCH=${1#*/}
  name=fleetpki_${version#v}_linux_$GOARCH.oci user=65532
  # A registry takes no plus sign in a tag.
  layout=$work/$name root=$work/$name.root tag=${version//+/_}
  echo "building $name" >&2
  mkdir -p "$root"/{etc/ssl/certs,usr/bin,usr/share/licenses/fleetpki,var/lib}
  build "$root/usr/bin/fleetpki"
  cp "$stage/LICENSE" "$root/usr/share/licenses/fleetpki"
  awk 1 "${roots[@]}" >"$root/etc/ssl/certs/ca-certificates.crt"
  echo "fleetpki:x:$user:$user::/var/lib/fleetpki:/sbin/nologin" >"$root/etc/passwd"
  echo "fleetpki:x:$user:" >"$root/etc/group"
  mkdir -m 1777 "$root/tmp"

  # Owners are set in the layer's headers, which takes no privilege.
  tar -C "$root" --owner=0 --group=0 --numeric-owner -cf "$root.tar" etc tmp usr var
  mkdir -m 700 "$root"/var/lib/fleetpki{,-frontend}
  tar -C "$root" --owner=$user --group=$user --numeric-owner -rf "$root.tar" var/lib/fleetpki{,-frontend}

  "$UMOCI" init --layout "$layout"
  "$UMOCI" new --image "$layout:$tag"
  "$UMOCI" raw add-layer --image "$layout:$tag" "$root.tar"
  # The default command has no --init, since a lost volume must not become a new CA.
  "$UMOCI" config --image "$layout:$tag" --os linux --architecture "$GOARCH" \
    --config.user $user:$user --config.env PATH=/usr/bin --config.entrypoint /usr/bin/fleetpki --config.cmd serve \
    --config.volume /var/lib/fleetpki --config.volume /var/lib/fleetpki-frontend \
    --config.exposedports 8140/tcp --config.exposedports 8141/tcp \
    --config.label org.opencontainers.image.title=fleetpki --config.label "org.opencontainers.image.version=$version" \
    --config.label org.opencontainers.image.licenses=Apache-2.0
  "$UMOCI" gc --layout "$layout"
  chmod -R u=rwX,go=rX "$layout"
  tar -C "$layout" --owner=0 --group=0 --numeric-owner -cf "$out/$name.tar" oci-layout index.json blobs
)

read -ra formats <<<"$FORMATS"
read -ra platforms <<<"$PLATFORMS"
read -ra images <<<"$IMAGES"
[[ -n ${formats[*]-}${platforms[*]-}${images[*]-} ]] || die "FORMATS, PLATFORMS and IMAGES are all empty, so there is nothing to build"
# shellcheck disable=SC2206 # It is a list of globs.
roots=($IMAGE_ROOTS)
for platform in ${images[@]+"${images[@]}"}; do
  [[ $platform == linux/* ]] || die "IMAGES lists $platform, but an image is for Linux; write one such as linux/amd64"
  [[ -s ${roots[0]-} ]] || die "an image needs the public CAs, and $IMAGE_ROOTS has none; name a PEM bundle with IMAGE_ROOTS=FILE, or build no image with IMAGES="
done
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
# What deploys fleetpki comes with it. The Salt extension is in the binary.
cp -R integrations "$stage"
rm -r "$stage/integrations/salt"
# The manual links to the rules by this path.
mkdir -p "$stage/packaging/prometheus"
cp packaging/prometheus/alerts.yml "$stage/packaging/prometheus"
"$stage/fleetpki" manual "$stage"
gzip -9n "$stage"/man1/*
chmod -R u=rwX,go=rX "$stage"

for format in ${formats[@]+"${formats[@]}"}; do package "$format"; done
for platform in ${platforms[@]+"${platforms[@]}"}; do archive "$platform"; done
for platform in ${images[@]+"${images[@]}"}; do image "$platform"; done

(cd "$out" && sha256sum fleetpki* >SHA256SUMS)
mkdir -p "$DIST"
mv "$out"/* "$DIST"
cat "$DIST/SHA256SUMS"
