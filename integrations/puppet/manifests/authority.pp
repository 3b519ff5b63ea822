# @summary Runs the authority.
#
# It makes a CA only if `create` or `import_from` asks for one, and never replaces the one that it has.
#
# @param create Whether to make a new CA if there is none.
# @param import_from Puppet Server's CA directory, to take over if there is no CA yet.
# @param names The names that agents and frontends dial. The machine's own is always among them.
# @param key_type The type of a new CA's keys.
# @param listen The address of the Puppet CA API. Set it to `off` beside a compiler.
# @param grpc_listen The address for frontends and admins.
# @param key_passphrase The passphrase of the key files. Those of a new or imported CA are encrypted with it.
#   For any other, run `fleetpki passphrase` before you set or change this.
# @param store The URL of a PostgreSQL database, without a password, in place of the embedded store.
# @param store_password That database's password.
# @param settings Any other keys of authority.yaml, such as `autosign` or `cert-ttl`.
class fleetpki::authority (
  Boolean $create = false,
  Optional[Fleetpki::Path] $import_from = undef,
  Array[Fleetpki::Host] $names = [],
  Enum['rsa-2048', 'rsa-3072', 'rsa-4096', 'ec-p256', 'ec-p384'] $key_type = 'rsa-3072',
  Variant[Fleetpki::Listen, Enum['off']] $listen = ':8140',
  Fleetpki::Listen $grpc_listen = ':8141',
  Optional[Sensitive[String[1]]] $key_passphrase = undef,
  Optional[String[1]] $store = undef,
  Optional[Sensitive[String[1]]] $store_password = undef,
  Fleetpki::Settings $settings = {},
) {
  include fleetpki

  if $create and $import_from {
    fail('Give fleetpki::authority either create or import_from, since it has one CA.')
  }
  if $store and $store =~ /:\/\/[^\/@]*:[^\/]*@|password=/ {
    fail('Take the password out of fleetpki::authority::store, where logs would show it, and give it as store_password.')
  }
  if String($settings['kms']) =~ /pin-value=/ {
    fail('Take the PIN out of the setting kms, where logs would show it, and name a file with pin-source.')
  }
  if $store_password and !$store {
    fail('fleetpki::authority::store_password needs store.')
  }

  $passphrase_file = '/etc/fleetpki/key-passphrase'
  $password_file = '/etc/fleetpki/pgpass'
  # The only copy of a passphrase may be one that was put there by hand, so neither file is ever removed.
  $secrets = {
    $passphrase_file => $key_passphrase,
    $password_file   => $store_password.then |$password| {
      $escaped = $password.unwrap.regsubst(/[\\:]/, '\\\\\0', 'G')
      Sensitive("*:*:*:*:${escaped}\n")
    },
  }.filter |$path, $content| { $content =~ NotUndef }
  $secrets.each |$path, $content| {
    fleetpki::secret { $path:
      content => $content,
      group   => 'fleetpki',
      before  => Fleetpki::Config_file['/etc/fleetpki/authority.yaml'],
      notify  => Service['fleetpki-authority'],
    }
  }

  $separator = if $store and '?' in $store { '&' } else { '?' }
  # Making a CA takes these as flags, and serving it takes them as settings.
  $shared = {
    'name'                => unless $names.empty { $names },
    'store'               => if $store_password { "${store}${separator}passfile=${password_file}" } else { $store },
    'key-passphrase-file' => if $key_passphrase { $passphrase_file },
  } + $settings.filter |$key, $value| { $key == 'kms' }
  $own = { 'listen' => $listen, 'grpc-listen' => $grpc_listen, 'dir' => undef, 'init' => undef }
  fleetpki::config_file { '/etc/fleetpki/authority.yaml':
    command => 'serve',
    content => fleetpki::config($shared + $own, $settings - 'kms'),
    notify  => Service['fleetpki-authority'],
  }

  $flags = $shared.map |$key, $values| { [$values].flatten.filter |$value| { $value }.map |$value| { "--${key}=${value}" } }.flatten
  $make_ca = if $import_from {
    ['/usr/bin/fleetpki', 'import', 'puppet', $import_from] + $flags
  } elsif $create {
    ['/usr/bin/fleetpki', 'init', "--key-type=${key_type}"] + $flags
  }
  # The marker outlives the data directory. Without it, losing that would bring a new CA, or the imported one as it once was.
  $marker = '/etc/fleetpki/ca-made'
  $stores = ['/var/lib/fleetpki/store.db', '/var/lib/fleetpki/store.url', $marker]
  if $make_ca {
    exec { 'fleetpki: make the CA':
      command   => $make_ca,
      creates   => $stores,
      timeout   => 0,
      # It prints the root's fingerprint, and what an import has skipped.
      logoutput => true,
      require   => Fleetpki::Config_file['/etc/fleetpki/authority.yaml'],
      before    => Service['fleetpki-authority'],
    }
  }

  # The unit has started only once the authority serves.
  service { 'fleetpki-authority':
    ensure    => running,
    enable    => true,
    provider  => systemd,
    subscribe => Package['fleetpki'],
  }
  -> file { $marker:
    content => "This machine has had a CA, so none is made again. Use fleetpki restore, or remove this file to start afresh.\n",
    mode    => '0644',
  }
}
