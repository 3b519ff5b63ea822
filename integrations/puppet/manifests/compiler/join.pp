# @summary Spends the frontend's token, before anything else changes.
# @api private
class fleetpki::compiler::join {
  $certname = $fleetpki::compiler::certname
  $token_file = '/etc/fleetpki/frontend.token'
  $credentials = '/var/lib/fleetpki-frontend/frontend/cert.pem'

  if $fleetpki::compiler::authorities.empty {
    include fleetpki::authority
    $authorities = [$fleetpki::authority::grpc_listen.regsubst(/\A(0\.0\.0\.0|\[::\])?:/, 'localhost:')]

    if $fleetpki::authority::listen == ":${fleetpki::compiler::port}" {
      fail("Give fleetpki::compiler its authorities, or if this machine is one, set fleetpki::authority::listen to 'off'.")
    }

    if $fleetpki::authority::import_from {
      # What the old CA signed or revoked after the import would be lost. The dry run keeps it up if the import cannot work.
      exec { 'fleetpki: stop the old CA':
        command => ['/bin/sh', '-c', '"$@" --dry-run && systemctl stop puppetserver', 'sh'] + $fleetpki::authority::make_ca,
        onlyif  => 'systemctl is-active --quiet puppetserver',
        creates => $fleetpki::authority::stores,
        path    => ['/usr/bin', '/bin'],
        timeout => 0,
        require => Fleetpki::Config_file['/etc/fleetpki/authority.yaml'],
        before  => Exec['fleetpki: make the CA'],
      }
    }

    $names = $fleetpki::compiler::alt_names.map |$alt_name| { "--alt-name=${alt_name}" }
    $script = "fleetpki token create --role=frontend \"\$@\" > ${token_file}"
    exec { 'fleetpki: make the token':
      command => ['/bin/sh', '-c', $script, 'sh', "--name=${certname}"] + $names,
      creates => $credentials,
      umask   => '077',
      path    => ['/usr/bin', '/bin'],
      require => Service['fleetpki-authority'],
      before  => Exec['fleetpki: join'],
    }
  } else {
    $authorities = $fleetpki::compiler::authorities
    fleetpki::secret { $token_file:
      content => $fleetpki::compiler::token,
      before  => Exec['fleetpki: join'],
    }
  }

  file { '/etc/fleetpki/join':
    ensure  => file,
    content => file('fleetpki/join'),
    owner   => 'root',
    group   => 'root',
    mode    => '0644',
    require => Package['fleetpki'],
  }
  exec { 'fleetpki: join':
    command => [
      '/bin/sh', '/etc/fleetpki/join', String($fleetpki::compiler::timeout), $credentials,
      "--authority=${authorities.join(',')}", "--name=${certname}", "--token-file=${token_file}",
    ],
    creates => $credentials,
    umask   => '077',
    path    => ['/usr/bin', '/bin'],
    timeout => 0,
    require => File['/etc/fleetpki/join'],
  }
}
