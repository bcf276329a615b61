// Numbers as the page spells them.

const NUMBER = new Intl.NumberFormat("en", { maximumFractionDigits: 2 });

export const numberText = NUMBER.format;

export function shareText(part, whole) {
  if (part === 0 || part === whole) return part ? "100%" : "0%";
  const percent = (100 * part) / whole;
  return percent < 0.1 ? "<0.1%" : `${Math.min(percent, 99.9).toFixed(1)}%`;
}

export function countText(count, noun, plural = `${noun}s`) {
  return `${numberText(count)} ${count === 1 ? noun : plural}`;
}

/** The server's sizes are `[height, width]`. People read width first. */
export function sizeText([height, width]) {
  return `${width} × ${height}`;
}
