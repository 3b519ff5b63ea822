# @summary A file that holds a secret, which reaches no diff, report or file bucket.
#
# @param content The secret. Without one, the file is removed.
# @param group The group that may read the file.
# @api private
define fleetpki::secret (
  Optional[Sensitive[String[1]]] $content,
  String[1] $group = 'root',
) {
  $mode = if $group == 'root' { '0600' } else { '0640' }
  file { $title:
    ensure    => if $content { 'file' } else { 'absent' },
    content   => $content,
    owner     => 'root',
    group     => $group,
    mode      => $mode,
    show_diff => false,
    backup    => false,
    require   => Package['fleetpki'],
  }
}
