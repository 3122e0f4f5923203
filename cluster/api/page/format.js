// Numbers, times and names as the page writes them.

const UNITS = ["B", "KiB", "MiB", "GiB", "TiB"];
const dates = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "medium" });
const numbers = new Intl.NumberFormat();

export const number = numbers.format;
export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
export const time = (unixSeconds) => dates.format(unixSeconds * 1000);
export const rate = (perSecond) => (perSecond > 0 && perSecond < 0.01 ? "< 0.01" : perSecond.toFixed(2));
export const sum = (values) => values.reduce((total, value) => total + value, 0);

/** Twelve characters are the fewest by which `NAME@DIGEST` names a version. */
export const shortDigest = (digest) => digest.slice(0, 12);

export function size(bytes) {
  if (!bytes) return "–";
  const power = Math.min(Math.floor(Math.log2(bytes) / 10), UNITS.length - 1);
  return `${(bytes / 1024 ** power).toFixed(power ? 1 : 0)} ${UNITS[power]}`;
}

/** Orders names with `a-2` before `a-10`. */
export const byName = new Intl.Collator(undefined, { numeric: true }).compare;

/** What was typed in a search field, as it is matched against lower-case text. */
export const query = (field) => field.value.trim().toLowerCase();
