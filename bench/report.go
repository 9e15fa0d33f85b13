package main

import (
	"bytes"
	"fmt"
	"html"
	"io"
	"slices"
	"strings"
	"text/tabwriter"

	"github.com/dustin/go-humanize"
)

// A report is the result of one workload.
type report struct {
	Workload string `json:"workload"`
	About    string `json:"about"`
	Rows     []row  `json:"contenders"`
}

// A row has one contender's medians.
type row struct {
	Name string `json:"name"`
	sample
	Slowest float64 `json:"slowest_per_second"`
	Fastest float64 `json:"fastest_per_second"`
	// Ratio is the first contender's rate over this one's, and CPURatio its CPU over this one's.
	Ratio    float64 `json:"first_over_this"`
	CPURatio float64 `json:"first_cpu_over_this"`
}

func newReport(w workload, contenders []contender, samples [][]sample) report {
	r := report{Workload: w.name, About: w.about}
	for i, c := range contenders {
		x := row{Name: c.name}
		for _, field := range []func(*sample) *float64{
			func(s *sample) *float64 { return &s.CPU },
			func(s *sample) *float64 { return &s.Memory },
			func(s *sample) *float64 { return &s.Start },
			func(s *sample) *float64 { return &s.Drain },
			func(s *sample) *float64 { return &s.P50 },
			func(s *sample) *float64 { return &s.P99 },
			func(s *sample) *float64 { return &s.Idle },
			func(s *sample) *float64 { return &s.PerSecond },
		} {
			var values []float64
			for _, s := range samples[i] {
				values = append(values, *field(&s))
			}
			slices.Sort(values)
			*field(&x.sample) = (values[len(values)/2] + values[(len(values)-1)/2]) / 2
			x.Slowest, x.Fastest = values[0], values[len(values)-1] // of the last field
		}
		r.Rows = append(r.Rows, x)
		if first := r.Rows[0]; x.PerSecond > 0 && x.CPU > 0 {
			r.Rows[i].Ratio, r.Rows[i].CPURatio = first.PerSecond/x.PerSecond, first.CPU/x.CPU
		}
	}
	return r
}

func whole(n float64) string { return humanize.Comma(int64(n + 0.5)) }

func (r report) print(to io.Writer) error {
	fmt.Fprintf(to, "%s: %s\n", r.Workload, r.About)
	table := tabwriter.NewWriter(to, 0, 0, 2, ' ', tabwriter.AlignRight)
	if r.Rows[0].P99 > 0 {
		fmt.Fprintln(table, "\tp50 ms\tp99 ms\tidle CPU %\tMiB\t")
		for _, x := range r.Rows {
			fmt.Fprintf(table, "%s\t%.2f\t%.2f\t%.2f\t%.0f\t\n", x.Name, x.P50, x.P99, x.Idle, x.Memory)
		}
	} else {
		fmt.Fprintln(table, "\tmsgs/s\trange\tfirst/this\tCPU µs\tfirst/this\tMiB\tstart ms\tdrain ms\t")
		for _, x := range r.Rows {
			fmt.Fprintf(table, "%s\t%s\t%s-%s\t%.2fx\t%.2f\t%.2fx\t%.0f\t%.0f\t%.0f\t\n",
				x.Name, whole(x.PerSecond), whole(x.Slowest), whole(x.Fastest), x.Ratio, x.CPU, x.CPURatio, x.Memory, x.Start, x.Drain)
		}
	}
	fmt.Fprintln(table)
	return table.Flush()
}

// drawChart gives each workload bars of messages a second, on a scale of its own.
func drawChart(reports []report) []byte {
	const left, barWidth, rowHeight, width = 190, 470, 20, 760
	var bars bytes.Buffer
	y := 8
	for _, r := range reports {
		y += rowHeight
		fmt.Fprintf(&bars, "<text x='12' y='%d'><tspan font-weight='600'>%s</tspan> <tspan fill='#57606a'>%s</tspan></text>\n", y, html.EscapeString(r.Workload), html.EscapeString(r.About))
		most := 1.0
		for _, x := range r.Rows {
			most = max(most, x.Fastest)
		}
		for _, x := range r.Rows {
			y += rowHeight
			colour := "#afb8c1"
			if strings.HasPrefix(x.Name, "settle") {
				colour = "#1f6feb"
			}
			at := func(rate float64) float64 { return left + barWidth*rate/most }
			fmt.Fprintf(&bars, "<text x='%d' y='%d' text-anchor='end'>%s</text><rect x='%d' y='%d' width='%.1f' height='14' fill='%s'/>",
				left-8, y, html.EscapeString(x.Name), left, y-12, at(x.PerSecond)-left, colour)
			fmt.Fprintf(&bars, "<path d='M%.1f %dH%.1f' stroke='#24292f'/><text x='%.1f' y='%d'>%s</text>\n", at(x.Slowest), y-5, at(x.Fastest), at(x.Fastest)+6, y, whole(x.PerSecond))
		}
		y += rowHeight / 2
	}
	return fmt.Appendf(nil, "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 %d %d' font-family='sans-serif' font-size='13' fill='#24292f'>\n<rect width='100%%' height='100%%' fill='#fff'/>\n%s</svg>\n", width, y+8, &bars)
}
