// Package version says which build is running, for `fleetpki version`, the metrics and the
// reports of frontends. A packager sets it at link time; otherwise it comes from what the
// Go toolchain recorded.
package version
