//go:build interop && linux && amd64

package interop

import (
	"cmp"
	"encoding/json"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// This file does a kubelet's work for one pod: it makes the volumes, and has runc start the containers.

type objectMeta struct {
	Name, UID, ResourceVersion, DeletionTimestamp string
	Labels                                        map[string]string
}

// podObject is as much of a Pod as the node heeds.
type podObject struct {
	Metadata objectMeta
	Spec     struct {
		InitContainers, Containers []containerSpec
		SecurityContext            struct{ RunAsUser, RunAsGroup, FSGroup int }
		Volumes                    []volumeSpec
	}
}

type containerSpec struct {
	Name, Image, RestartPolicy string
	Command, Args              []string
	Env                        []struct {
		Name, Value string
		ValueFrom   *struct{ SecretKeyRef struct{ Name, Key string } }
	}
	Ports        []struct{ ContainerPort int }
	VolumeMounts []struct {
		Name, MountPath string
		ReadOnly        bool
	}
	SecurityContext                             struct{ ReadOnlyRootFilesystem bool }
	StartupProbe, LivenessProbe, ReadinessProbe *probeSpec
}

type probeSpec struct {
	HTTPGet struct {
		Scheme, Path string
		Port         int
	}
}

type volumeSpec struct {
	Name                  string
	PersistentVolumeClaim *struct{ ClaimName string }
	ConfigMap, Secret     *struct {
		Name, SecretName string
		DefaultMode      fs.FileMode
		Optional         bool
		Items            []struct{ Key, Path string }
	}
}

// containerImage is an image that has been unpacked.
type containerImage struct {
	root                 string
	entrypoint, cmd, env []string
	mounts               []ociMount
}

type ociMount struct {
	Source      string   `json:"source"`
	Destination string   `json:"destination"`
	Type        string   `json:"type"`
	Options     []string `json:"options,omitempty"`
}

func bindMount(source, destination string, readOnly bool) ociMount {
	return ociMount{source, destination, "bind", []string{"bind", map[bool]string{true: "ro", false: "rw"}[readOnly]}}
}

type pod struct {
	podObject
	node    *node
	dir     string
	network *network
	running map[string]*container
	// shown has the version of each Secret and ConfigMap that a volume shows.
	shown   map[string]string
	ready   bool
	crashes int
}

type container struct {
	*daemon
	// started is set once the startup probe has passed, and stopping once it was told to stop.
	started, stopping bool
}

func (c *container) hasEnded() bool {
	select {
	case <-c.ended:
		return true
	default:
		return false
	}
}

func (p *pod) containers() []containerSpec {
	return slices.Concat(p.Spec.InitContainers, p.Spec.Containers)
}

// log returns all that the pod's containers have written.
func (p *pod) log(t *testing.T) string {
	t.Helper()
	return readFile(t, filepath.Join(p.dir, "log"))
}

// advance starts the containers that do not run, each after the sidecars before it, and reports whether all are ready.
func (p *pod) advance(t *testing.T) (ready bool) {
	t.Helper()
	for _, volume := range p.Spec.Volumes {
		p.fill(t, volume)
	}
	ready = true
	for _, spec := range p.containers() {
		c := p.running[spec.Name]
		if c != nil && c.hasEnded() {
			p.crashes++
			c = nil
			time.Sleep(time.Second)
		}
		if c == nil {
			c = p.start(t, spec)
		}
		if c.started = c.started || p.passes(t, spec.StartupProbe); !c.started {
			return false
		}
		ready = ready && p.passes(t, spec.LivenessProbe) && p.passes(t, spec.ReadinessProbe)
	}
	return ready
}

// windDown stops the containers from the last to the first, and reports whether all have ended.
func (p *pod) windDown(t *testing.T) bool {
	t.Helper()
	for _, spec := range slices.Backward(p.containers()) {
		c := p.running[spec.Name]
		if c == nil || c.hasEnded() {
			continue
		}
		if !c.stopping {
			_ = syscall.Kill(c.pid, syscall.SIGTERM) // runc passes it on, unless it has just ended.
			c.stopping = true
		}
		return false
	}
	return true
}

func (p *pod) passes(t *testing.T, probe *probeSpec) bool {
	t.Helper()
	return probe == nil || p.network.answers(t, cmp.Or(probe.HTTPGet.Scheme, "http"), probe.HTTPGet.Port, probe.HTTPGet.Path)
}

func (p *pod) volumeDir(volume volumeSpec) string {
	if volume.PersistentVolumeClaim != nil {
		return filepath.Join(p.node.dir, "claims", volume.PersistentVolumeClaim.ClaimName)
	}
	return filepath.Join(p.dir, "volumes", volume.Name)
}

// fill gives a volume the owner, modes and links that a kubelet would, and keeps a Secret's or ConfigMap's files current.
func (p *pod) fill(t *testing.T, volume volumeSpec) {
	t.Helper()
	dir, source := p.volumeDir(volume), cmp.Or(volume.ConfigMap, volume.Secret)
	if !exists(dir) {
		mode := map[bool]fs.FileMode{true: 0o777, false: 0o775}[volume.PersistentVolumeClaim == nil]
		require.NoError(t, os.MkdirAll(dir, 0o755))
		require.NoError(t, os.Chown(dir, 0, p.Spec.SecurityContext.FSGroup))
		require.NoError(t, os.Chmod(dir, mode|fs.ModeSetgid))
	}
	if source == nil {
		return
	}
	files, version := p.node.files(t, volume.Secret != nil, cmp.Or(source.Name, source.SecretName))
	require.True(t, version != "" || source.Optional, "%s lacks its volume %s", p.Metadata.Name, volume.Name)
	if version == p.shown[volume.Name] {
		return
	}
	p.shown[volume.Name] = version
	if source.Items != nil {
		chosen := map[string]string{}
		for _, item := range source.Items {
			require.Contains(t, files, item.Key)
			chosen[item.Path] = files[item.Key]
		}
		files = chosen
	}
	current := "..version" + version
	require.NoError(t, os.MkdirAll(filepath.Join(dir, current), 0o755))
	for name, text := range files {
		require.NoError(t, os.Chmod(writeFile(t, filepath.Join(dir, current), name, text), source.DefaultMode|0o440))
		_ = os.Symlink("..data/"+name, filepath.Join(dir, name)) // An earlier version has made most.
	}
	require.NoError(t, os.Symlink(current, filepath.Join(dir, "..next")))
	require.NoError(t, os.Rename(filepath.Join(dir, "..next"), filepath.Join(dir, "..data")))
}

func (p *pod) start(t *testing.T, spec containerSpec) *container {
	t.Helper()
	image, found := p.node.images[spec.Image]
	require.True(t, found, "the node has no image %s", spec.Image)
	args, env := slices.Concat(spec.Command, spec.Args), slices.Clone(image.env)
	if spec.Command == nil {
		args = slices.Concat(image.entrypoint, map[bool][]string{true: image.cmd, false: spec.Args}[spec.Args == nil])
	}
	for _, variable := range spec.Env {
		if from := variable.ValueFrom; from != nil {
			files, _ := p.node.files(t, true, from.SecretKeyRef.Name)
			require.Contains(t, files, from.SecretKeyRef.Key)
			variable.Value = files[from.SecretKeyRef.Key]
		}
		env = append(env, variable.Name+"="+variable.Value)
	}
	mounts := slices.Concat([]ociMount{
		{"proc", "/proc", "proc", nil}, {"tmpfs", "/dev", "tmpfs", []string{"mode=755"}}, {"shm", "/dev/shm", "tmpfs", []string{"mode=1777"}},
	}, image.mounts, []ociMount{bindMount(p.node.hostsFile(), "/etc/hosts", true)})
	for _, mount := range spec.VolumeMounts {
		volume := p.Spec.Volumes[slices.IndexFunc(p.Spec.Volumes, func(v volumeSpec) bool { return v.Name == mount.Name })]
		mounts = append(mounts, bindMount(p.volumeDir(volume), mount.MountPath, mount.ReadOnly || cmp.Or(volume.Secret, volume.ConfigMap) != nil))
	}
	user := p.Spec.SecurityContext
	config, err := json.Marshal(settings{
		"ociVersion": "1.0.2", "hostname": p.Metadata.Name, "mounts": mounts,
		"root": settings{"path": image.root, "readonly": spec.SecurityContext.ReadOnlyRootFilesystem},
		"process": settings{
			"args": args, "env": env, "cwd": "/", "noNewPrivileges": true, "capabilities": settings{},
			"user": settings{"uid": user.RunAsUser, "gid": user.RunAsGroup, "additionalGids": []int{user.FSGroup}},
		},
		"linux": settings{"cgroupsPath": p.Metadata.UID + "." + spec.Name, "namespaces": []settings{
			{"type": "mount"}, {"type": "pid"}, {"type": "uts"}, {"type": "ipc"}, {"type": "network", "path": p.network.path()},
		}},
	})
	require.NoError(t, err)
	bundle, id := filepath.Dir(writeFile(t, p.dir, spec.Name+"/config.json", string(config))), p.Metadata.Name+"."+spec.Name
	runc := p.node.runc()
	c := &container{daemon: startDaemon(t, id, "sh", "-c", fmt.Sprintf("exec %s run --bundle %s %s >>%s/log 2>&1", runc, bundle, id, p.dir))}
	// A container outlives a runc that is killed. The error is for one that has ended.
	t.Cleanup(func() { _ = exec.Command("sh", "-c", runc+" delete --force "+id).Run() })
	p.running[spec.Name] = c
	return c
}

// hostImage is an image of this machine's programs, in which the pods' user has a name.
func hostImage(t *testing.T, entrypoint []string, writable ...string) containerImage {
	t.Helper()
	image := containerImage{root: publicDir(t), entrypoint: entrypoint, env: []string{"PATH=" + os.Getenv("PATH"), "HOME=/tmp", "LANG=C.UTF-8"}}
	top, err := os.ReadDir("/")
	require.NoError(t, err)
	for _, entry := range top {
		path := "/" + entry.Name()
		if info, err := os.Stat(path); err == nil && info.IsDir() && !slices.Contains(strings.Fields("/dev /proc /run /srv /sys /tmp"), path) {
			image.mounts = append(image.mounts, bindMount(path, path, true))
		}
	}
	image.mounts = append(image.mounts, ociMount{"tmpfs", "/tmp", "tmpfs", []string{"mode=1777"}})
	for name, entry := range map[string]string{"/etc/passwd": "server:x:65532:65532::/tmp:/bin/sh\n", "/etc/group": "server:x:65532:\n"} {
		file := writeFile(t, t.TempDir(), "file", readFile(t, name)+entry)
		require.NoError(t, os.Chmod(file, 0o644))
		image.mounts = append(image.mounts, bindMount(file, name, true))
	}
	for _, dir := range writable {
		run(t, "chown", "-R", "65532:65532", dir).ok(t)
		image.mounts = append(image.mounts, bindMount(dir, dir, false))
	}
	return image
}
