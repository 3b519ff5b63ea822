# @summary Makes Puppet Server a compiler, with its own CA off and a frontend beside it.
#
# The compiler has this machine's certname. A run fails unless the compiler then answers an agent's request.
#
# @param mode In `front` mode the frontend ends TLS, and in `mirror` mode Puppet Server does.
# @param authorities The gRPC addresses of the authorities. Without any, fleetpki::authority runs on this machine.
# @param token A token from `fleetpki token create --role frontend --name CERTNAME`. Only the first run needs it.
# @param alt_names Other names that agents dial, if the authority is on this machine. Otherwise the token has them.
# @param address The IP address that agents reach. The default is all of the machine's.
# @param port The port at which agents get catalogs.
# @param ca_port In mirror mode, the frontend's port, which agents set as their `ca_port`.
# @param upstream_port In front mode, Puppet Server's port on loopback.
# @param server_package Puppet Server's package, such as `openvox-server`, or false if other code installs it first.
# @param server_confdir The directory that holds Puppet Server's conf.d and services.d.
# @param settings Any other keys of frontend.yaml, such as `metrics-listen`.
# @param timeout How many seconds to wait for the authority at the first run, and for the compiler to work.
class fleetpki::compiler (
  Enum['front', 'mirror'] $mode = 'front',
  Array[Fleetpki::Address] $authorities = [],
  Optional[Sensitive[String[1]]] $token = undef,
  Array[Fleetpki::Host] $alt_names = [],
  Optional[Pattern[/\A[\d.]+\z/, /\A\h*:[\h:.]+\z/]] $address = undef,
  Fleetpki::Port $port = 8140,
  Fleetpki::Port $ca_port = 8142,
  Fleetpki::Port $upstream_port = 18140,
  Variant[String[1], Boolean[false]] $server_package = 'puppetserver',
  Fleetpki::Path $server_confdir = $facts['aio_agent_version'] ? {
    undef   => '/etc/puppet/puppetserver',
    default => '/etc/puppetlabs/puppetserver',
  },
  Fleetpki::Settings $settings = {},
  Integer[1] $timeout = 300,
) {
  include fleetpki

  if defined(Class['fleetpki::renew']) {
    fail('Do not give a compiler fleetpki::renew, since its frontend renews the same files.')
  }
  if $authorities.empty and $token {
    fail('fleetpki::compiler::token needs authorities, such as ca.example.com:8141.')
  }
  unless $authorities.empty or $alt_names.empty {
    fail('Give the alt names of a compiler to `fleetpki token create --alt-name`, and not to fleetpki::compiler.')
  }

  $certname = $trusted['certname']
  $host = if $address and ':' in $address { "[${address}]" } else { $address }
  $everywhere = $address in [undef, '0.0.0.0', '::']

  contain fleetpki::compiler::join, fleetpki::compiler::server, fleetpki::compiler::frontend

  # A server that is in use is stopped only once the token and all settings have passed. It may then
  # hand its port over to the frontend, and it starts on the ssldir that the frontend has filled.
  Class['fleetpki::compiler::join']
  -> Exec['fleetpki: check auth.conf']
  -> Fleetpki::Config_file['/etc/fleetpki/frontend.yaml']
  -> Exec['fleetpki: stop Puppet Server']
  -> Service['fleetpki-frontend']
  -> Service['puppetserver']

  fleetpki_compiler_check { $certname:
    address => if $everywhere { '127.0.0.1' } else { $address },
    port    => $port,
    ssldir  => $fleetpki::ssldir,
    timeout => $timeout,
    require => Service['puppetserver'],
  }
}
