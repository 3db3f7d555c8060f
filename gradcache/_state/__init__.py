"""What a step changes, and how that is rewound and rolled back."""
