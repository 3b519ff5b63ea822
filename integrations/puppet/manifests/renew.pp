# @summary Runs `fleetpki renew puppet` every hour, which keeps an agent's certificate, CA bundle and CRLs current.
#
# A run fails unless the command has worked once with these parameters.
#
# @param server The Puppet port of the authority or of a frontend. For a compiler in mirror mode, that is its ca_port.
# @param within Renew a certificate that ends within this time.
# @param on_change A shell command to run after the files have changed.
class fleetpki::renew (
  Fleetpki::Address $server,
  Pattern[/\A(\d+[smhdy])+\z/] $within = '30d',
  Optional[String[1]] $on_change = undef,
) {
  include fleetpki

  if defined(Class['fleetpki::compiler']) {
    fail('Do not give a compiler fleetpki::renew, since its frontend renews the same files.')
  }

  $command = [
    '/usr/bin/fleetpki', 'renew', 'puppet',
    "--server=${server}", "--ssldir=${fleetpki::ssldir}", "--name=${trusted['certname']}", "--within=${within}",
  ] + if $on_change { ["--exec=${on_change}"] } else { [] }
  $unit = '/etc/systemd/system/fleetpki-renew.service'
  file {
    default:
      ensure => file,
      owner  => 'root',
      group  => 'root',
      mode   => '0644',
      before => Exec['fleetpki: renew once'],
    ;
    $unit:
      content => epp('fleetpki/fleetpki-renew.service.epp', { 'command' => $command }),
    ;
    '/etc/systemd/system/fleetpki-renew.timer':
      content => file('fleetpki/fleetpki-renew.timer'),
      notify  => Service['fleetpki-renew.timer'],
    ;
  }

  # A copy of the unit records that it has worked, so that a later outage of the authority fails no agent's run.
  $tried = '/etc/fleetpki/renew.tried'
  $script = "systemctl daemon-reload && systemctl start fleetpki-renew.service && cp ${unit} ${tried}"
  exec { 'fleetpki: renew once':
    command  => "${script} || { journalctl --unit fleetpki-renew.service --lines 10 --output cat; exit 1; }",
    unless   => "cmp -s ${unit} ${tried}",
    provider => shell,
    path     => ['/usr/bin', '/bin'],
    timeout  => 0,
    require  => Package['fleetpki'],
  }

  service { 'fleetpki-renew.timer':
    ensure   => running,
    enable   => true,
    provider => systemd,
    require  => Exec['fleetpki: renew once'],
  }
}
