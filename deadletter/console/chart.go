package console

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/dustin/go-humanize"
)

const (
	// otherSeries is the colour that all groups after the largest few share.
	otherSeries = 5
	minColumns  = 24
	chartHeight = 100.0
)

// A chart shows arrivals over time, stacked by group. Its unit of width is a column.
type chart struct {
	Columns []column
	Width   int
	// Top is the count at the top of the axis, and Middle half of it.
	Top, Middle int
	Step        string
	Times       [3]string
}

type column struct {
	X     int
	Label string
	Bars  []bar
}

type bar struct {
	Series    int
	Y, Height string
}

// newChart returns nil if no letter's time is known.
func newChart(s selection) *chart {
	if len(s.Groups) == 0 || len(s.Groups[0].Arrivals) == 0 {
		return nil
	}
	counts := make([][otherSeries + 1]int, len(s.Groups[0].Arrivals))
	totals := make([]int, len(counts))
	for rank, g := range s.Groups {
		for i, n := range g.Arrivals {
			counts[i][min(rank, otherSeries)] += n
			totals[i] += n
		}
	}
	step := s.Summary.Step
	c := &chart{Width: max(len(counts), minColumns), Top: roundUp(slices.Max(totals))}
	c.Middle = c.Top / 2
	c.Step = strings.TrimPrefix(strings.TrimSpace(humanize.RelTime(time.Time{}, time.Time{}.Add(step), "", "")), "1 ")
	if step > 24*time.Hour {
		c.Step = fmt.Sprint(int(step.Hours()/24), " days")
	}

	padding := c.Width - len(counts)
	timeAt := func(x int) string {
		layout := "Jan 2 15:04"
		if step < time.Minute {
			layout += ":05"
		} else if step >= 24*time.Hour {
			layout = "Jan 2 2006"
		}
		return s.Summary.Start.Add(time.Duration(x-padding) * step).Format(layout)
	}
	c.Times = [3]string{timeAt(0), timeAt(c.Width / 2), timeAt(c.Width)}
	for i, stack := range counts {
		if totals[i] > 0 {
			x := padding + i
			c.Columns = append(c.Columns, column{x, humanize.Comma(int64(totals[i])) + " from " + timeAt(x), stackBars(stack[:], c.Top)})
		}
	}
	return c
}

func stackBars(counts []int, top int) (bars []bar) {
	y := chartHeight
	for series, n := range counts {
		if n > 0 {
			height := max(chartHeight*float64(n)/float64(top), 0.6) // one letter stays visible
			y -= height
			bars = append(bars, bar{series, fmt.Sprintf("%.2f", y), fmt.Sprintf("%.2f", height)})
		}
	}
	return bars
}

// roundUp returns a round, even number of at least n.
func roundUp(n int) int {
	unit := 2
	for 10*unit < n {
		unit *= 10
	}
	return max((n+unit-1)/unit, 1) * unit
}
