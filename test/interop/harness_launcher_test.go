//go:build interop && linux

package interop

import (
	"encoding/json"
	"fmt"
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// The launcher knows the layout of Debian's package.
const (
	packagedJar    = "/usr/share/puppetserver/puppetserver.jar"
	packagedConfig = "/etc/puppet/puppetserver"

	caService         = "certificate-authority-service"
	disabledCAService = "certificate-authority-disabled-service"
)

const consoleLogging = `<configuration>
<appender name="console" class="ch.qos.logback.core.ConsoleAppender"><encoder><pattern>%date %level %message%n</pattern></encoder></appender>
<root level="info"><appender-ref ref="console"/></root>
</configuration>`

// The analytics service is the one that checks for updates and sends telemetry.
var analyticsService = regexp.MustCompile(`(?m)^.*analytics.*$`)

// configure writes the puppet.conf that the server and `puppetserver ca` share.
func (p *puppetServer) configure(t *testing.T, cadir string) {
	t.Helper()
	writeFile(t, p.dir, "conf/puppet.conf", fmt.Sprintf(`[main]
confdir = %s
ssldir = %s
cadir = %s
certname = %s
dns_alt_names = localhost
server = localhost
serverport = %d
%s
`, p.path("conf"), p.path("ssl"), cadir, p.name, p.port, shortKey))
}

// launch runs the packaged server, with the packaged access rules, on loopback.
func (p *puppetServer) launch(t *testing.T, service string, behindFrontend bool) {
	t.Helper()
	p.start(t, "java", p.javaArgs(t, service, behindFrontend)...)
}

// javaArgs writes the server's settings, and returns the arguments that start it with them.
func (p *puppetServer) javaArgs(t *testing.T, service string, behindFrontend bool) []string {
	t.Helper()
	services := readFile(t, packagedConfig+"/services.d/bootstrap.cfg") + "\n" + readFile(t, packagedConfig+"/services.d/ca.cfg")
	services = strings.ReplaceAll(analyticsService.ReplaceAllString(services, ""), caService, service)
	for _, name := range []string{"conf.d/auth.conf", "conf.d/web-routes.conf"} {
		writeFile(t, p.dir, name, readFile(t, packagedConfig+"/"+name))
	}
	all := p.settings(t, behindFrontend)
	if p.webserver != "" {
		delete(all, "webserver")
		writeFile(t, p.dir, "conf.d/webserver.conf", p.webserver)
	}
	text, err := json.Marshal(all) // JSON is HOCON.
	require.NoError(t, err)
	writeFile(t, p.dir, "conf.d/test.conf", string(text))
	require.NoError(t, os.MkdirAll(p.path("tmp"), 0o700))

	return []string{
		// The server lives for a minute, so a quick start beats peak speed.
		"-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-Xmx1g",
		"-Djava.io.tmpdir=" + p.path("tmp"), "-Djruby.lib=/usr/share/jruby/lib",
		"-jar", packagedJar, "--config", p.path("conf.d"), "--restart-file", p.path("run/restart"),
		"--bootstrap-config", writeFile(t, p.dir, "services.cfg", services),
	}
}

func (p *puppetServer) settings(t *testing.T, behindFrontend bool) settings {
	t.Helper()
	webserver := settings{"ssl-host": "127.0.0.1", "ssl-port": p.port, "client-auth": "want"}
	if behindFrontend {
		webserver = settings{"host": "127.0.0.1", "port": p.port}
	}
	jruby := settings{
		"max-active-instances": 1,
		"ruby-load-path":       []string{"/usr/lib/puppetserver/ruby/vendor_ruby"},
		"gem-home":             p.path("gems"),
		"gem-path":             []string{"/usr/lib/puppetserver/vendored-jruby-gems"},
	}
	for _, kind := range []string{"conf", "code", "var", "run", "log"} {
		jruby["server-"+kind+"-dir"] = p.path(kind)
	}
	logging := writeFile(t, p.dir, "logging.xml", consoleLogging)
	return settings{
		"webserver":             webserver,
		"jruby-puppet":          jruby,
		"authorization":         settings{"allow-header-cert-info": behindFrontend},
		"certificate-authority": settings{"allow-subject-alt-names": true},
		"global":                settings{"logging-config": logging},
		"metrics":               settings{"server-id": "test"},
		"product":               settings{"check-for-updates": false},
		"dropsonde":             settings{"enabled": false},
	}
}
