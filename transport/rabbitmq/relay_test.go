package rabbitmq_test

import (
	"io"
	"net"
	"net/url"
	"sync"
)

// relay gives a URL that leads to the broker through edit, which sees what clients
// write, and cuts the connection by returning nil.
func (b *broker) relay(edit func([]byte) []byte) string {
	u := must(url.Parse(b.url))(b.t)
	target, listener := u.Host, must(net.Listen("tcp", "127.0.0.1:0"))(b.t)
	var links sync.WaitGroup
	links.Go(func() {
		for client, err := listener.Accept(); err == nil; client, err = listener.Accept() {
			links.Go(func() {
				defer client.Close()
				server, err := net.Dial("tcp", target)
				if err != nil {
					return
				}
				defer server.Close()
				links.Go(func() { _, _ = io.Copy(client, server) })
				for buffer := make([]byte, 64<<10); err == nil; {
					n, _ := client.Read(buffer)
					edited := edit(buffer[:n])
					if len(edited) == 0 {
						return
					}
					_, err = server.Write(edited)
				}
			})
		}
	})
	b.t.Cleanup(func() {
		_ = listener.Close()
		links.Wait()
	})
	u.Host = listener.Addr().String()
	return u.String()
}
