// Draws the timelines, and lets a mouse, a finger or the keyboard choose a point, which is described under the plot.
"use strict";

const config = { displayModeBar: false, showTips: false, doubleClick: "reset" };
const LETTER_WIDTH = 7;

function explore(plot) {
  const figure = plot.closest("figure"), { data, layout } = JSON.parse(plot.dataset.figure);
  const whole = { "xaxis.range": [...layout.xaxis.range], "yaxis.range": [...layout.yaxis.range] };
  const { margin, height } = layout, peak = JSON.parse(plot.dataset.peak);
  const marker = Object.assign(document.createElement("i"), { className: "marker" });
  let chosen = peak;

  // Each point that has a description and whose curve is shown, from left to right, as [curve, index].
  const points = () => data
    .flatMap((trace, curve) => trace.visible === false ? [] : trace.meta.readings.map((_, at) => [curve, at]))
    .sort((a, b) => data[a[0]].x[a[1]] - data[b[0]].x[b[1]]);
  const share = (value, [low, high]) => (value - low) / (high - low);
  const left = (x) => margin.l + share(x, plot.layout.xaxis.range) * (plot.clientWidth - margin.l - margin.r);
  const top = (y) => height - margin.b - share(y, plot.layout.yaxis.range) * (height - margin.t - margin.b);
  const place = ([curve, at]) => [left(data[curve].x[at]), top(data[curve].y[at])];
  const isInView = ([x, y]) =>
    x >= margin.l - 1 && x <= plot.clientWidth - margin.r + 1 && y >= margin.t - 1 && y <= height - margin.b + 1;

  function choose(point = chosen) {
    const [x, y] = place(chosen = point), [curve, at] = point;
    Object.assign(marker.style, { left: `${x}px`, top: `${y}px` });
    marker.hidden = !isInView([x, y]) || data[curve].visible === false;
    const reading = figure.querySelector("output"), words = data[curve].meta.readings[at];
    if (reading.textContent !== words) reading.textContent = words;
  }

  // The nearest point, however far: a peak is then easy to hit.
  function chooseNear({ clientX, clientY }) {
    const box = plot.getBoundingClientRect();
    const distance = (point) => Math.hypot(...place(point).map((at, axis) => at - [clientX - box.x, clientY - box.y][axis]));
    const shown = points().filter((point) => isInView(place(point)));
    if (shown.length) choose(shown.reduce((best, point) => distance(point) < distance(best) ? point : best));
  }

  function centre(width) {
    const end = whole["xaxis.range"][1], x = data[chosen[0]].x[chosen[1]];
    const start = Math.max(0, Math.min(x - width / 2, end - width));
    Plotly.relayout(plot, { "xaxis.range": [start, start + width], "yaxis.range": [...whole["yaxis.range"]] });
  }

  const span = () => plot.layout.xaxis.range[1] - plot.layout.xaxis.range[0];
  function go(point) {
    choose(point);
    if (!isInView(place(chosen))) centre(span());
  }
  function step(by) {
    const all = points(), at = all.findIndex(([curve, index]) => curve === chosen[0] && index === chosen[1]);
    go(all[Math.max(0, Math.min(all.length - 1, at + by))]);
  }
  const moves = { peak: () => go(peak), in: () => centre(span() / 3), out: () => centre(whole["xaxis.range"][1]) };
  const keys = {
    ArrowLeft: () => step(-1), ArrowRight: () => step(1), PageUp: () => step(-20), PageDown: () => step(20),
    Home: () => step(-Infinity), End: () => step(Infinity),
  };

  // A phase is named only where its name fits before the next one's.
  function nameThePhases() {
    plot.querySelectorAll(".annotation").forEach((name) => {
      const [phase, next] = layout.annotations.slice(Number(name.dataset.index));
      const room = (next ? left(next.x) : plot.clientWidth) - left(phase.x);
      name.style.visibility = room < name.textContent.length * LETTER_WIDTH ? "hidden" : "";
    });
  }

  Plotly.newPlot(plot, data, { ...layout, width: plot.clientWidth }, config);
  plot.append(marker);
  const refresh = () => { choose(); nameThePhases(); };
  plot.on("plotly_afterplot", refresh);
  plot.on("plotly_relayout", refresh);
  new ResizeObserver(() => plot.clientWidth && Plotly.relayout(plot, { width: plot.clientWidth })).observe(plot);

  // plotly would zoom on a swipe, which has to scroll the page.
  plot.addEventListener("touchstart", (event) => event.stopPropagation(), { capture: true, passive: true });
  plot.addEventListener("pointermove", (event) => event.pointerType === "mouse" && chooseNear(event));
  plot.addEventListener("pointerup", chooseNear);
  plot.addEventListener("keydown", (event) => {
    if (event.key in keys && !event.altKey && !event.metaKey) {
      event.preventDefault();
      keys[event.key]();
    }
  });
  for (const button of figure.querySelectorAll(".moves button")) button.onclick = moves[button.value];
  figure.querySelectorAll(".keys button").forEach((button, curve) => {
    button.onclick = () => {
      const visible = data[curve].visible === false;
      button.setAttribute("aria-pressed", visible);
      Plotly.restyle(plot, { visible }, [curve]);
    };
  });
}

// Each is drawn when it first comes near the screen, so that a page of many runs opens at once.
const watcher = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) {
    if (isIntersecting && target.clientWidth) {
      watcher.unobserve(target);
      explore(target);
    }
  }
}, { rootMargin: "600px" });
document.querySelectorAll("[data-figure]").forEach((plot) => watcher.observe(plot));

// A link to a run opens it.
function openRun(hash) {
  const run = document.getElementById(hash.slice(1));
  if (run?.matches("details")) run.open = true;
}
addEventListener("hashchange", () => openRun(location.hash));
addEventListener("click", ({ target }) => target.matches("a[href^='#']") && openRun(target.hash));
openRun(location.hash);
