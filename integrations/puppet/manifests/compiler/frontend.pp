# @summary Runs the frontend beside Puppet Server.
# @api private
class fleetpki::compiler::frontend {
  $host = $fleetpki::compiler::host
  $port = $fleetpki::compiler::port
  $by_mode = if $fleetpki::compiler::mode == 'front' {
    {
      'listen'          => "${host}:${port}",
      'puppet-upstream' => "https://127.0.0.1:${fleetpki::compiler::upstream_port}",
      'puppet-probe'    => undef,
    }
  } else {
    {
      'listen'          => "${host}:${fleetpki::compiler::ca_port}",
      'puppet-upstream' => undef,
      'puppet-probe'    => if $fleetpki::compiler::everywhere { "127.0.0.1:${port}" } else { "${host}:${port}" },
    }
  }
  $own = {
    'dir'           => undef,
    'authority'     => $fleetpki::compiler::join::authorities,
    'token-file'    => $fleetpki::compiler::join::token_file,
    'name'          => $fleetpki::compiler::certname,
    'puppet-ssldir' => $fleetpki::ssldir,
    # A server that is stopped reads the new files when it starts, so that is no failure.
    'puppet-reload' => 'systemctl try-reload-or-restart puppetserver',
  }

  fleetpki::config_file { '/etc/fleetpki/frontend.yaml':
    command => 'frontend',
    content => fleetpki::config($own + $by_mode, $fleetpki::compiler::settings),
    notify  => Service['fleetpki-frontend'],
  }
  file {
    default:
      ensure  => file,
      owner   => 'root',
      group   => 'root',
      mode    => '0644',
      require => Package['fleetpki'],
      notify  => Service['fleetpki-frontend'],
    ;
    '/etc/systemd/system/fleetpki-frontend.service.d':
      ensure => directory,
    ;
    '/etc/systemd/system/fleetpki-frontend.service.d/ssldir.conf':
      content => "# Puppet manages this file.\n[Service]\nReadWritePaths=-${fleetpki::ssldir}\n",
    ;
  }

  # The unit has started only once the frontend has filled the ssldir.
  service { 'fleetpki-frontend':
    ensure    => running,
    enable    => true,
    provider  => systemd,
    subscribe => Package['fleetpki'],
  }
}
