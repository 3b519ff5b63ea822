# Read by dist.sh, in the directory where it has gathered these files.
name: fleetpki
version: ${VERSION}
arch: ${ARCH}
section: admin
maintainer: The fleetpki maintainers
homepage: https://github.com/fleetpki/fleetpki
license: Apache-2.0
description: |-
  One certificate authority and key store for Puppet and Salt
  The authority, the frontend that runs beside each master, and the
  operator's commands, with PAM and PKCS#11.

contents:
  - { src: fleetpki, dst: /usr/bin/fleetpki }
  - { src: config/*.yaml, dst: /etc/fleetpki/, type: config|noreplace }
  - { src: systemd/*.service, dst: /usr/lib/systemd/system/ }
  - { src: systemd/sysusers.conf, dst: /usr/lib/sysusers.d/fleetpki.conf }
  - { src: man1/*.gz, dst: /usr/share/man/man1/ }
  - { src: completions/fleetpki.bash, dst: /usr/share/bash-completion/completions/fleetpki }
  - { src: completions/fleetpki.fish, dst: /usr/share/fish/vendor_completions.d/fleetpki.fish }
  - { src: completions/fleetpki.zsh, dst: /usr/share/zsh/vendor-completions/_fleetpki, packager: deb }
  - { src: completions/fleetpki.zsh, dst: /usr/share/zsh/site-functions/_fleetpki, packager: rpm }
  - { src: "*.md", dst: /usr/share/doc/fleetpki/ }
  - { src: packaging, dst: /usr/share/doc/fleetpki/packaging, type: tree }
  - { src: integrations, dst: /usr/share/doc/fleetpki/integrations, type: tree }
  - { src: docs, dst: /usr/share/doc/fleetpki/docs, type: tree }
  - { src: LICENSE, dst: /usr/share/doc/fleetpki/copyright, packager: deb }
  - { src: LICENSE, dst: /usr/share/licenses/fleetpki/LICENSE, type: license, packager: rpm }

scripts:
  postinstall: scripts/postinstall
  preremove: scripts/preremove
  postremove: scripts/postremove

overrides:
  deb:
    depends:
      - libc6 (>= ${GLIBC})
      - libpam0g
      - systemd | systemd-standalone-sysusers | systemd-sysusers
  rpm:
    depends:
      - glibc >= ${GLIBC}
      - libpam.so.0()(64bit)
      - /usr/bin/systemd-sysusers
