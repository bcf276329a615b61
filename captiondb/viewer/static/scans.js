// What the pages that read the whole dataset share.

import { link } from "./address.js";
import { follow } from "./api.js";
import { element, fill, notice } from "./dom.js";
import { countText, numberText } from "./text.js";

/** Shows the progress of a pass over `count` records, and gives its result. */
export async function scan(route, parameters, { title, count }, outlet, signal) {
  const bar = element("progress", { max: count, "aria-label": title });
  const text = element("span");
  const waiting = notice(title, [bar, text]);
  for await (const answer of follow(route, parameters, signal)) {
    if (answer.done) return answer;
    if (!waiting.isConnected) fill(outlet, waiting);
    const read = `${numberText(answer.scanned)} of ${countText(count, "record")} read.`;
    fill(text, read, " It goes on if you leave this page.");
    if (answer.scanned < count) bar.value = answer.scanned;
    else bar.removeAttribute("value");
  }
}

/** Links to the first of them. They are of the dataset `other`, if that is given. */
export function damaged({ count, positions }, other) {
  const links = positions.map((position, i) => {
    const href = link("record", { position, other: other ? true : "" });
    return [i > 0 && ", ", element("a", { href }, String(position))];
  });
  const lead = element("strong", {}, countText(count, "damaged record"));
  const where = [other && ` in ${other.name}`, count === 1 ? ", at position " : ", at positions "];
  const more = count > links.length && ", …";
  return count > 0 && element("p.left-out", {}, lead, where, links, more);
}
