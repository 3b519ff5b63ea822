# @summary Installs fleetpki. The other classes include this one.
#
# @param package_source A .deb or .rpm on the machine. Without it, the package comes from the machine's repositories.
# @param package_ensure The package's `ensure`. With `latest`, a newer package_source is installed and the services restart.
# @param ssldir What `puppet config print ssldir` prints. The default is that of Puppet's own packages, or else Debian's.
class fleetpki (
  Optional[Fleetpki::Path] $package_source = undef,
  String[1] $package_ensure = 'installed',
  Fleetpki::Path $ssldir = $facts['aio_agent_version'] ? {
    undef   => '/var/lib/puppet/ssl',
    default => '/etc/puppetlabs/puppet/ssl',
  },
) {
  unless $facts['kernel'] == 'Linux' {
    fail('The fleetpki module needs Linux with systemd. Elsewhere, schedule `fleetpki renew puppet` as the manual says.')
  }

  $provider = $package_source ? {
    undef     => undef,
    /\.deb\z/ => 'dpkg',
    /\.rpm\z/ => 'rpm',
    default   => fail("package_source must end in .deb or .rpm, and is ${package_source}"),
  }
  package { 'fleetpki':
    ensure   => $package_ensure,
    source   => $package_source,
    provider => $provider,
  }
}
