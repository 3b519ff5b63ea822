# @summary Quotes a command for ExecStart, so that systemd expands nothing in it.
# @param words The program and its arguments.
# @return The command line.
# @api private
function fleetpki::unit_words(Array[String] $words) >> String {
  $quoted = $words.map |$word| {
    $escaped = $word.regsubst(/[\\"]/, '\\\\\0', 'G').regsubst(/[%$]/, '\0\0', 'G').regsubst(/\n/, '\\\\n', 'G')
    "\"${escaped}\""
  }
  $quoted.join(' ')
}
