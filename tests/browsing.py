"""What the tests of the live page share: measures that are taken inside the browser."""

OFFLINE = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
OFFLINE += ["--disable-background-networking", "--disable-component-update"]

# The page waits a second between its questions, which a test need not.
HURRY = """{
  const wait = setTimeout;
  window.setTimeout = (call, ms) => wait(call, ms === 1000 ? 250 : ms);
}"""

# Notes each label that is drawn on a canvas, and whether all of it is inside.
NOTE_LABELS = """{
  window.labels = {};
  const fill = CanvasRenderingContext2D.prototype.fillText;
  CanvasRenderingContext2D.prototype.fillText = function (text, x, y) {
    const size = this.measureText(text);
    const inside = x - size.actualBoundingBoxLeft >= 0
      && x + size.actualBoundingBoxRight <= this.canvas.width;
    window.labels[text] = inside && (window.labels[text] ?? true);
    fill.call(this, text, x, y);
  };
}"""

# Whether a coloured line crosses the chart at each of some shares of its width.
INKED = """(shares) => {
  const canvas = document.querySelector("#chart canvas"), area = document.querySelector(".u-over");
  return shares.map((share) => {
    const x = Math.round(area.offsetLeft + share * area.offsetWidth);
    const { data } = canvas.getContext("2d").getImageData(x, area.offsetTop, 1, area.offsetHeight);
    return data.some((red, i) => i % 4 === 0 && data[i + 3] > 99 && data[i + 2] - red > 99);
  });
}"""

# Each edge as the titles of the boxes that it touches, in order.
EDGES = """() => {
  const origin = document.querySelector("#graph svg").getBoundingClientRect();
  return [...document.querySelectorAll("#graph path")].map((path) => {
    const touched = new Set(), length = path.getTotalLength();
    for (let step = 0; step <= 200; step++) {
      const { x, y } = path.getPointAtLength((length * step) / 200);
      for (const box of document.querySelectorAll(".node")) {
        const { left, right, top, bottom } = box.getBoundingClientRect();
        const across = left - 1 <= x + origin.left && x + origin.left <= right + 1;
        if (across && top - 1 <= y + origin.top && y + origin.top <= bottom + 1)
          touched.add(box.querySelector("b").textContent);
      }
    }
    return [...touched];
  });
}"""

# The texts in the graph's boxes that are not wholly inside their box and the window.
CLIPPED = """() => [...document.querySelectorAll(".node > *")].filter((line) => {
  const range = document.createRange(), box = line.parentElement.getBoundingClientRect();
  range.selectNodeContents(line);
  return [...range.getClientRects()].some(({ left, right, top, bottom }) =>
    left < Math.max(box.left, 0) || right > Math.min(box.right, innerWidth)
    || top < box.top || bottom > box.bottom);
}).map((line) => line.textContent)"""

# For each text: its colour and that behind it, as they are painted.
COLOURS = """() => {
  const paint = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  const painted = (colours) => {
    for (paint.fillStyle of colours) paint.fillRect(0, 0, 1, 1);
    return [...paint.getImageData(0, 0, 1, 1).data].slice(0, 3);
  };
  const behind = (at) =>
    at ? [...behind(at.parentElement), getComputedStyle(at).backgroundColor] : [];
  return [...document.body.querySelectorAll("*")]
    .filter((each) => each.checkVisibility() && [...each.childNodes].some((n) => n.data?.trim()))
    .map((each) =>
      [each.textContent, painted([getComputedStyle(each).color]), painted(behind(each))]);
}"""


def contrast(first, second):
    """As WCAG 2 defines it."""

    def luminance(colour):
        parts = (each / 255 for each in colour)
        linear = (c / 12.92 if c <= 0.04045 else ((c + 0.055) / 1.055) ** 2.4 for c in parts)
        return sum(w * c for w, c in zip((0.2126, 0.7152, 0.0722), linear, strict=True))

    dark, light = sorted(map(luminance, (first, second)))
    return (light + 0.05) / (dark + 0.05)
