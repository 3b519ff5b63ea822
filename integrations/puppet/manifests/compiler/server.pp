# @summary Sets Puppet Server up for the mode, and runs it.
# @api private
class fleetpki::compiler::server {
  $confdir = $fleetpki::compiler::server_confdir
  $ssldir = $fleetpki::ssldir
  $front = $fleetpki::compiler::mode == 'front'

  $own = {
    'access-log-config' => "${confdir}/request-logging.xml",
    'ssl-cert'          => "${ssldir}/certs/${fleetpki::compiler::certname}.pem",
    'ssl-key'           => "${ssldir}/private_keys/${fleetpki::compiler::certname}.pem",
  }
  $by_mode = if $front {
    {
      'ssl-host'    => '127.0.0.1',
      'ssl-port'    => $fleetpki::compiler::upstream_port,
      'ssl-ca-cert' => "${ssldir}/fleetpki-frontend.pem",
      'client-auth' => 'need',
    }
  } else {
    {
      'ssl-host'     => $fleetpki::compiler::address.lest || { '0.0.0.0' },
      'ssl-port'     => $fleetpki::compiler::port,
      'ssl-ca-cert'  => "${ssldir}/certs/ca.pem",
      'ssl-crl-path' => "${ssldir}/crl.pem",
      'client-auth'  => 'want',
    }
  }
  # Whether headers are believed stands in the same file as who may connect, so that no run can change only one of them.
  $webserver = { 'webserver' => $own + $by_mode, 'authorization' => { 'allow-header-cert-info' => $front } }
  $files = {
    "${confdir}/conf.d/webserver.conf" => fleetpki::config($webserver),
    "${confdir}/services.d/ca.cfg"     => file('fleetpki/ca.cfg'),
  }

  if $fleetpki::compiler::server_package {
    package { $fleetpki::compiler::server_package:
      ensure  => installed,
      require => Class['fleetpki::compiler::join'],
      before  => Exec['fleetpki: check auth.conf'],
    }
  }

  # Puppet Server does not start if two files have the same setting.
  $duplicate = ['grep', '-rlE', '--include=*.conf', '--exclude=webserver.conf', '^[^#/]*allow-header-cert-info', "${confdir}/conf.d"]
  $advice = 'echo "Remove allow-header-cert-info from $("$@"), since fleetpki::compiler sets it in webserver.conf."; exit 1'
  exec { 'fleetpki: check auth.conf':
    command => ['/bin/sh', '-c', $advice, 'sh'] + $duplicate,
    onlyif  => [$duplicate],
    path    => ['/usr/bin', '/bin'],
  }

  # The files change only while the server is stopped. A restart after the change would come too
  # late to free the port for the frontend, and would be forgotten if the run failed before it.
  $digests = $files.map |$path, $content| { "${sha256($content)}  ${path}" }
  exec { 'fleetpki: stop Puppet Server':
    command => 'systemctl stop puppetserver',
    unless  => [['/bin/sh', '-c', 'printf "%s\n" "$@" | sha256sum --check --status', 'sh'] + $digests],
    path    => ['/usr/bin', '/bin'],
  }
  $files.each |$path, $content| {
    file { $path:
      ensure  => file,
      content => $content,
      owner   => 'root',
      group   => 'root',
      mode    => '0644',
      require => Exec['fleetpki: stop Puppet Server'],
      before  => Service['puppetserver'],
    }
  }

  service { 'puppetserver':
    ensure   => running,
    enable   => true,
    provider => systemd,
  }
}
