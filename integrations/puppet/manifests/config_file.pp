# @summary A service's config file, which is replaced only by one that fleetpki can read.
#
# @param command The command that reads it.
# @param content Its text.
# @api private
define fleetpki::config_file (
  Enum['serve', 'frontend'] $command,
  String $content,
) {
  # Wrong settings end the command with status 2. After right ones it stops at the data directory, with status 1.
  $check = "/usr/bin/fleetpki ${command} --config '%' --dir /dev/null/none; [ \$? = 1 ]"
  file { $title:
    ensure       => file,
    content      => $content,
    owner        => 'root',
    group        => 'root',
    mode         => '0644',
    validate_cmd => $check,
    require      => Package['fleetpki'],
  }
}
