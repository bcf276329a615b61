// The pictures that the dataset shares with the one that --against names.

export { create } from "./duplicates.js";
